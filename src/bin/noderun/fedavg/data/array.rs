//! A typed array as IDX and NumPy files store one.

use anyhow::{Context, Result, bail, ensure};
use noderun::half::f16;
use noderun::ndarray::{ArrayD, IxDyn, ShapeBuilder};

use super::names::Collector;
use super::part::Part;
use super::{Features, Names, Shape, Volume, numbers};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Unsigned,
    Signed,
    Float,
    // Bytes or UTF-32, padded with zeros.
    Text { unit: usize },
}

/// The type of an array's elements.
#[derive(Clone, Copy, Debug)]
pub struct Element {
    pub kind: Kind,
    pub size: usize,
    pub big_endian: bool,
}

impl Element {
    fn bits(self, bytes: &[u8]) -> u64 {
        let push = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
        if self.big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rfold(0, push) }
    }

    fn signed(self, bytes: &[u8]) -> i64 {
        let unused = 64 - 8 * self.size;
        (self.bits(bytes) << unused) as i64 >> unused
    }

    fn number(self, bytes: &[u8]) -> f64 {
        match (self.kind, self.size) {
            (Kind::Float, 2) => f16::from_bits(self.bits(bytes) as u16).into(),
            (Kind::Float, 4) => f32::from_bits(self.bits(bytes) as u32).into(),
            (Kind::Float, _) => f64::from_bits(self.bits(bytes)),
            (Kind::Signed, _) => self.signed(bytes) as f64,
            _ => self.bits(bytes) as f64,
        }
    }

    fn text(self, bytes: &[u8]) -> String {
        match self.kind {
            Kind::Unsigned => self.bits(bytes).to_string(),
            Kind::Signed => self.signed(bytes).to_string(),
            Kind::Float => self.number(bytes).to_string(),
            Kind::Text { unit: 1 } => String::from_utf8_lossy(bytes).into_owned(),
            Kind::Text { unit } => {
                let letter = |unit| char::from_u32(self.bits(unit) as u32).unwrap_or('\u{fffd}');
                bytes.chunks_exact(unit).map(letter).collect()
            }
        }
    }
}

pub struct Array {
    /// For messages.
    pub name: String,
    pub element: Element,
    pub shape: Vec<usize>,
    pub column_major: bool,
    pub bytes: Vec<u8>,
}

impl Array {
    /// Refuses an array whose bytes do not fill its shape.
    pub fn checked(self) -> Result<Self> {
        let Self { name, shape, bytes, .. } = &self;
        let size = shape.iter().try_fold(self.element.size, |size, &side| size.checked_mul(side));
        ensure!(
            !shape.is_empty() && size != Some(0),
            "{name} has no samples; its shape is {shape:?}"
        );
        ensure!(
            size == Some(bytes.len()),
            "{name} is truncated or damaged: its shape {shape:?} takes {} bytes, and it has {}; \
             fetch or save it again",
            size.unwrap_or(usize::MAX),
            bytes.len()
        );
        Ok(self)
    }

    /// These samples, with their classes and clients.
    pub fn into_part(self, labels: Option<&Self>, owners: Option<&Self>) -> Result<Part> {
        let labels = labels.map(|labels| labels.names_for(&self)).transpose()?.unwrap_or_default();
        let owners = owners.map(|owners| owners.names_for(&self)).transpose()?;
        let (shape, features) = self.into_features()?;
        Ok(Part::of_array(shape, features, labels, owners))
    }

    fn names_for(&self, samples: &Self) -> Result<Names> {
        let (Self { name, shape, .. }, count) = (self, samples.shape[0]);
        ensure!(shape[0] == count, "{name} has {} entries, {} has {count}", shape[0], samples.name);
        ensure!(
            shape[1..].iter().all(|&side| side == 1),
            "{name} has the shape {shape:?}, not one value a sample; if it is one-hot, save its argmax"
        );
        let mut collector = Collector::default();
        for (index, bytes) in self.bytes.chunks_exact(self.element.size).enumerate() {
            collector
                .push(&self.element.text(bytes))
                .with_context(|| format!("{name}[{index}]"))?;
        }
        Ok(collector.names)
    }

    fn into_features(mut self) -> Result<(Shape, Features)> {
        let (name, element) = (&self.name, self.element);
        ensure!(!matches!(element.kind, Kind::Text { .. }), "{name} holds text, not numbers");
        let image = |channels, height, width| Shape::Image(Volume { channels, height, width });
        let (shape, axes): (_, &[usize]) = match self.shape[1..] {
            [] => (Shape::Row(1), &[0]),
            [features] => (Shape::Row(features), &[0, 1]),
            [height, width] => (image(1, height, width), &[0, 1, 2]),
            [height, width, channels @ ..=4] if channels < height => {
                (image(channels, height, width), &[0, 3, 1, 2])
            }
            [channels, height, width] => (image(channels, height, width), &[0, 1, 2, 3]),
            _ => bail!("{name} has the shape {:?}; a sample is a row or an image", self.shape),
        };
        let bytes = std::mem::take(&mut self.bytes);
        if (element.kind, element.size) == (Kind::Unsigned, 1) {
            return Ok((shape, Features::Bytes(self.in_order(bytes, axes)?)));
        }
        let values = bytes.chunks_exact(element.size).map(|bytes| element.number(bytes)).collect();
        drop(bytes);
        let values = self.in_order(values, axes)?;
        if let Some(at) = values.iter().position(|&value| !numbers::is_usable(value)) {
            let (sample, value) = (at / shape.size(), values[at]);
            bail!("{name}[{sample}] holds {value:e}; fill it in or remove the sample");
        }
        Ok((shape, Features::Numbers(values)))
    }

    /// `values` in row-major order along `axes`.
    fn in_order<T: Copy>(&self, values: Vec<T>, axes: &[usize]) -> Result<Vec<T>> {
        if !self.column_major && axes.is_sorted() {
            return Ok(values);
        }
        let array = ArrayD::from_shape_vec(IxDyn(&self.shape).set_f(self.column_major), values)?;
        Ok(array.permuted_axes(axes).iter().copied().collect())
    }
}
