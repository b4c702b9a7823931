//! The shapes of samples and of feature maps.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What one sample is. Files hold it as the list of its sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Vec<usize>", try_from = "Vec<usize>")]
pub enum Shape {
    Row(usize),
    Image(Volume),
}

impl Shape {
    pub fn size(self) -> usize {
        match self {
            Self::Row(features) => features,
            Self::Image(volume) => volume.size(),
        }
    }
}

impl From<Shape> for Vec<usize> {
    fn from(shape: Shape) -> Self {
        match shape {
            Shape::Row(features) => vec![features],
            Shape::Image(Volume { channels, height, width }) => vec![channels, height, width],
        }
    }
}

impl TryFrom<Vec<usize>> for Shape {
    type Error = &'static str;

    fn try_from(sides: Vec<usize>) -> Result<Self, Self::Error> {
        let size = sides.iter().try_fold(1_usize, |size, &side| size.checked_mul(side));
        match (size, &sides[..]) {
            (Some(1..), &[features]) => Ok(Self::Row(features)),
            (Some(1..), &[channels, height, width]) => {
                Ok(Self::Image(Volume { channels, height, width }))
            }
            _ => Err("the shape is neither a row nor an image"),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Row(features) => write!(formatter, "{features} features"),
            Self::Image(Volume { channels: 1, height, width }) => {
                write!(formatter, "{height}x{width} pixels")
            }
            Self::Image(Volume { channels, height, width }) => {
                write!(formatter, "{channels}x{height}x{width} pixels")
            }
        }
    }
}

/// The size of an image or of a stack of feature maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Volume {
    pub channels: usize,
    pub height: usize,
    pub width: usize,
}

impl Volume {
    #[inline(always)]
    pub fn size(self) -> usize {
        self.channels * self.height * self.width
    }

    #[inline(always)]
    pub fn at(self, channel: usize, y: usize, x: usize) -> usize {
        (channel * self.height + y) * self.width + x
    }
}
