//! A model's contents, by name.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;

use ndarray::{Array, ArrayView, ArrayViewD, ArrayViewMut, Dimension};
use sha2::{Digest, Sha256};

use super::scalar::Values;
use super::{Fault, Scalar};
use crate::Result;

/// Named tensors: the form in which a [`Model`](super::Model) is averaged, sent and stored.
///
/// ```
/// use noderun::federated::Tensors;
/// use noderun::ndarray::{Array2, arr0};
///
/// let mut tensors = Tensors::new();
/// tensors.parameter("weight", &Array2::<f32>::eye(2));
/// tensors.buffer("batches", &arr0(7_i64));
///
/// let mut weight = Array2::<f32>::zeros((2, 2));
/// tensors.copy_to("weight", &mut weight)?;
/// assert_eq!(weight[[1, 1]], 1.0);
/// assert_eq!(tensors.values::<i64>("batches")?, [7]);
/// # Ok::<(), noderun::Error>(())
/// ```
#[derive(Clone, Default, PartialEq)]
pub struct Tensors {
    pub(super) by_name: BTreeMap<String, Tensor>,
    /// A name that was added twice, which would hide one of a model's tensors from averaging.
    repeated: Option<String>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Tensor {
    pub kind: Kind,
    pub shape: Vec<usize>,
    pub values: Values,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Parameter,
    Buffer,
}

impl Tensors {
    /// No tensors.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn check_names(&self) -> Result<()> {
        match &self.repeated {
            Some(name) => Err(Fault::tensor(name, "is named twice; give each its own name").into()),
            None => Ok(()),
        }
    }

    /// Adds a copy of something that training optimises: an array, a view, a slice or a `Vec`.
    pub fn parameter<'a, T: Scalar, D: Dimension>(
        &mut self,
        name: impl Into<String>,
        array: impl Into<ArrayView<'a, T, D>>,
    ) {
        self.insert(name.into(), Tensor::copy_of(Kind::Parameter, array.into()));
    }

    /// Adds a copy of something that training only tracks, such as a running mean or a counter.
    /// It is averaged, but never goes through a strategy's step or a lossy wire format.
    pub fn buffer<'a, T: Scalar, D: Dimension>(
        &mut self,
        name: impl Into<String>,
        array: impl Into<ArrayView<'a, T, D>>,
    ) {
        self.insert(name.into(), Tensor::copy_of(Kind::Buffer, array.into()));
    }

    pub(super) fn insert(&mut self, name: String, tensor: Tensor) {
        match self.by_name.entry(name) {
            Entry::Occupied(taken) => self.repeated = Some(taken.key().clone()),
            Entry::Vacant(free) => _ = free.insert(tensor),
        }
    }

    /// Copies a tensor into an array, a view, a slice or a `Vec` of the same type and shape.
    ///
    /// # Errors
    ///
    /// [`Fault::Tensor`] if there is no such tensor, or it has another type or shape.
    pub fn copy_to<'a, T: Scalar, D: Dimension>(
        &self,
        name: &str,
        array: impl Into<ArrayViewMut<'a, T, D>>,
    ) -> Result<()> {
        let (source, mut target) = (self.view::<T>(name)?, array.into());
        if source.shape() != target.shape() {
            let problem = format!("has shape {:?}, not {:?}", source.shape(), target.shape());
            return Err(Fault::tensor(name, problem).into());
        }
        match (target.as_slice_mut(), source.as_slice()) {
            (Some(target), Some(source)) => target.copy_from_slice(source),
            _ => target.assign(&source),
        }
        Ok(())
    }

    /// A tensor with its shape.
    ///
    /// # Errors
    ///
    /// [`Fault::Tensor`] if there is no such tensor, or it has another type.
    pub fn view<T: Scalar>(&self, name: &str) -> Result<ArrayViewD<'_, T>> {
        ArrayView::from_shape(self.find(name)?.shape.as_slice(), self.values(name)?)
            .map_err(|error| Fault::tensor(name, format!("has no valid shape: {error}")).into())
    }

    /// A tensor's elements in row-major order.
    ///
    /// # Errors
    ///
    /// [`Fault::Tensor`] if there is no such tensor, or it has another type.
    pub fn values<T: Scalar>(&self, name: &str) -> Result<&[T]> {
        let values = &self.find(name)?.values;
        T::peel(values).ok_or_else(|| {
            Fault::tensor(name, format!("holds {}, not {}", values.type_name(), T::NAME)).into()
        })
    }

    /// The names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    /// A digest of every name, type, shape and bit, as 64 hex digits.
    pub fn sha256(&self) -> String {
        sha256(self.iter())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.by_name.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut Values> {
        self.by_name.values_mut().map(|tensor| &mut tensor.values)
    }

    fn find(&self, name: &str) -> Result<&Tensor, Fault> {
        self.by_name.get(name).ok_or_else(|| Fault::tensor(name, "is not in the model"))
    }
}

impl Tensor {
    pub fn copy_of<T: Scalar, D: Dimension>(kind: Kind, array: ArrayView<'_, T, D>) -> Self {
        let values = match array.as_slice() {
            Some(row_major) => row_major.to_vec(),
            None => {
                let mut row_major = Array::from_elem(array.raw_dim(), T::zeroed());
                row_major.assign(&array);
                row_major.into_raw_vec_and_offset().0
            }
        };
        Self { kind, shape: array.shape().to_vec(), values: T::wrap(values) }
    }
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::Parameter, Self::Buffer];

    pub fn name(self) -> &'static str {
        match self {
            Self::Parameter => "parameter",
            Self::Buffer => "buffer",
        }
    }
}

/// Everything but the values, as in `parameter f32 [784, 200]`.
impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {} {:?}", self.kind.name(), self.values.type_name(), self.shape)
    }
}

impl fmt::Debug for Tensors {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.by_name.fmt(formatter)
    }
}

pub(super) fn sha256<'a>(tensors: impl Iterator<Item = (&'a str, &'a Tensor)>) -> String {
    let mut digest = Sha256::new();
    for (name, tensor) in tensors {
        let shape: Vec<u8> =
            tensor.shape.iter().flat_map(|&length| (length as u64).to_le_bytes()).collect();
        let type_name = tensor.values.type_name();
        for field in [name.as_bytes(), type_name.as_bytes(), &shape, tensor.values.bytes()] {
            digest.update((field.len() as u64).to_le_bytes());
            digest.update(field);
        }
    }
    format!("{:x}", digest.finalize())
}
