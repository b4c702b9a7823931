//! Samples' features before they are scaled.

/// The features of all samples, one sample after another, as the file has them.
pub enum Features {
    Bytes(Vec<u8>),
    /// Doubles, since a column such as a timestamp varies too little for floats until it is scaled.
    Numbers(Vec<f64>),
}

impl Features {
    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(values) => values.len(),
            Self::Numbers(values) => values.len(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = f64> {
        let (bytes, numbers): (&[u8], &[f64]) = match self {
            Self::Bytes(values) => (values, &[]),
            Self::Numbers(values) => (&[], values),
        };
        bytes.iter().copied().map(f64::from).chain(numbers.iter().copied())
    }

    pub fn select(&self, samples: &[usize], width: usize) -> Self {
        fn rows<T: Copy>(values: &[T], samples: &[usize], width: usize) -> Vec<T> {
            let rows = samples.iter().map(|sample| &values[sample * width..][..width]);
            Vec::from_iter(rows).concat()
        }
        match self {
            Self::Bytes(values) => Self::Bytes(rows(values, samples, width)),
            Self::Numbers(values) => Self::Numbers(rows(values, samples, width)),
        }
    }
}
