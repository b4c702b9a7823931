//! The shapes of samples and of feature maps.

use std::fmt;

/// What one sample is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
