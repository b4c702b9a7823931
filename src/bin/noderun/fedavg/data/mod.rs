//! From the user's files to scaled training and test samples.
//!
//! Each reader gives a [`Part`]: samples as the file has them. Everything after that (the test
//! split, class numbers, scaling) is the same for all formats and happens here.

mod array;
mod columns;
mod features;
mod file;
mod idx;
mod names;
mod npz;
mod numbers;
mod samples;
mod scaling;
mod sheet;
mod speed_list;
mod table;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use self::columns::Heading;
use self::features::Features;
pub use self::names::Names;
use self::numbers::Decimal;
pub use self::samples::Samples;
pub use self::scaling::Scaling;
use super::random::{Purpose, Random};
use super::shape::{Shape, Volume};
use crate::output::file_name;

const DIGITS: &[u8] = include_bytes!("digits.csv.gz");
const MAX_CLASSES: usize = 10_000;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Data")]
#[group(skip)]
pub struct Options {
    /// `digits` (built in), a folder of IDX files, a CSV file or an .npz file
    #[arg(long, value_name = "PATH", default_value = "digits")]
    pub data: PathBuf,
    /// A CSV or .npz file to test on
    #[arg(long, value_name = "FILE")]
    pub test_data: Option<PathBuf>,
    /// The share of each class that is held out when there are no test data
    #[arg(long, value_name = "SHARE", default_value_t = 0.2, value_parser = super::ranges::inner_share)]
    pub test_fraction: f64,
    /// The column with the classes, by name or number [default: `label` or the like, else the last]
    #[arg(long, alias = "label-column", value_name = "COLUMN")]
    pub label: Option<String>,
    /// The column that names each sample's client
    #[arg(long, value_name = "COLUMN", conflicts_with_all = ["clients", "partition"])]
    pub client_column: Option<String>,
    /// Columns that are not features
    #[arg(long, value_name = "COLUMNS", value_delimiter = ',')]
    pub ignore_columns: Vec<String>,
    /// Leave out the rows that have a missing value
    #[arg(long)]
    pub skip_incomplete_rows: bool,
    /// Read each row as an image of HxW or CxHxW pixels
    #[arg(long, value_name = "SHAPE", value_parser = image_shape)]
    pub image: Option<Volume>,
    /// Whether a CSV file names its columns, where that is unclear
    #[arg(long, value_name = "yes|no", hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub header: Option<bool>,
    /// A CSV file's decimal mark, where that is unclear
    #[arg(long, value_name = "point|comma", hide_possible_values = true)]
    pub decimal: Option<Decimal>,
}

fn image_shape(text: &str) -> Result<Volume, String> {
    let side = |side: &str| side.parse().ok().filter(|side| (1..=1 << 16).contains(side));
    match text.split(['x', 'X']).map(side).collect::<Option<Vec<usize>>>().as_deref() {
        Some(&[height, width]) => Ok(Volume { channels: 1, height, width }),
        Some(&[channels, height, width]) => Ok(Volume { channels, height, width }),
        _ => Err("write height and width as 28x28, or with channels first as 3x32x32".into()),
    }
}

/// Samples as one file has them.
struct Part {
    shape: Shape,
    features: Features,
    /// A table's columns, if it names them.
    heading: Option<Heading>,
    labels: Names,
    owners: Option<Names>,
}

/// Training samples, and test samples if the file sets some apart.
type Parts = (Part, Option<Part>);

/// Scaled training and test samples, and what their numbers stand for.
pub struct Dataset {
    pub shape: Shape,
    pub heading: Option<Heading>,
    pub classes: Vec<String>,
    pub scaling: Scaling,
    pub train: Samples,
    pub test: Samples,
    /// The client of each training sample, if the data names them.
    pub owners: Option<Names>,
    /// The client of each test sample, if the data names them.
    pub test_owners: Option<Names>,
    /// Whether `test` holds this silo's own samples, which no other rank has.
    pub has_own_test: bool,
    /// Where the test samples come from.
    pub split: String,
    /// What was assumed or skipped, for the user to check.
    pub remarks: Vec<String>,
    /// The same for a silo's own file, which no other rank has read.
    pub silo_remarks: Vec<String>,
}

impl Dataset {
    pub fn load(options: &Options) -> Result<Self> {
        let mut remarks = Vec::new();
        let (train, test) = read(&options.data, options, None, &mut remarks)?;
        let (train, test, split) = match (&options.test_data, test) {
            (Some(path), _) => {
                let test = read_tests(path, options, Some(&train), &mut remarks)?;
                (train, test, format!("from {}", file_name(path)))
            }
            (None, Some(test)) => (train, test, "the data's own".to_owned()),
            (None, None) => {
                let (train, test) = hold_out(train, options.test_fraction)?;
                let percent = (options.test_fraction * 1e4).round() / 100.0;
                (train, test, format!("{percent} % of each class, the same for every seed"))
            }
        };
        let classes = Names::sorted_union(&[&train.labels, &test.labels]);
        if let Some(class) = classes.iter().find(|class| !train.labels.names.contains(class)) {
            remarks.push(format!("the class {class:?} has test samples but no training samples"));
        }
        let scaling = Scaling::fit(&train.features, train.shape);
        Self::assemble(train, test, classes, scaling, split, remarks)
    }

    /// A silo's own samples. The test data, which all silos hold, set the classes and the scaling,
    /// so that nothing about `path` need leave this rank.
    pub fn load_silo(path: &Path, options: &Options) -> Result<Self> {
        let (mut remarks, mut silo_remarks) = (Vec::new(), Vec::new());
        let common = options.test_data.as_deref().context("--silo-data needs --test-data")?;
        let test = read_tests(common, options, None, &mut remarks)?;
        let (train, _) = read(path, options, Some(&test), &mut silo_remarks)?;
        let classes = Names::sorted_union(&[&test.labels]);
        if let Some(class) = train.labels.names.iter().find(|class| !classes.contains(class)) {
            let (path, common) = (path.display(), common.display());
            bail!("{path} has the class {class:?}; {common} must have a sample of every class");
        }
        let scaling = Scaling::fit(&test.features, test.shape);
        let split = format!("from {}", file_name(common));
        Ok(Self { silo_remarks, ..Self::assemble(train, test, classes, scaling, split, remarks)? })
    }

    fn assemble(
        train: Part,
        test: Part,
        classes: Vec<String>,
        scaling: Scaling,
        split: String,
        remarks: Vec<String>,
    ) -> Result<Self> {
        let (shape, other) = (train.shape, test.shape);
        ensure!(shape == other, "a training sample is {shape}, but a test sample is {other}");
        // A pixel's place says what it is, and a column's does not.
        ensure!(
            train.heading.is_some() == test.heading.is_some() || matches!(shape, Shape::Image(_)),
            "of the training and the test data, only one names its columns, so they cannot be \
             matched; give both files a line of names"
        );
        ensure!(
            classes.len() > 1,
            "all samples have one label; name the right column with --label"
        );
        Ok(Self {
            train: Samples::new(train.features, &scaling, train.labels.numbered_as(&classes)),
            test: Samples::new(test.features, &scaling, test.labels.numbered_as(&classes)),
            owners: train.owners.map(Names::into_sorted),
            test_owners: test.owners,
            has_own_test: false,
            heading: train.heading,
            shape,
            classes,
            scaling,
            split,
            remarks,
            silo_remarks: Vec::new(),
        })
    }

    /// A digest of the values that ranks must have in common, however their files spell them.
    pub fn digest(&self, with_training: bool) -> String {
        let mut digest = Sha256::new();
        digest.update(format!("{} {}", self.shape, self.classes.len()));
        self.test.digest(&mut digest);
        if with_training {
            self.train.digest(&mut digest);
            for owners in self.owners.iter() {
                digest.update(bytemuck::cast_slice(&owners.of_sample));
            }
        }
        format!("{:x}", digest.finalize())
    }
}

/// Each client's samples a second, in the order of `ids`.
pub fn read_speeds(path: &Path, ids: &[String], options: &Options) -> Result<Vec<f64>> {
    speed_list::parse(&file::decode(file::read(path)?)?, ids, options.decimal)
}

/// Reads any format. A table's columns are matched with those of `like`.
fn read(
    path: &Path,
    options: &Options,
    like: Option<&Part>,
    remarks: &mut Vec<String>,
) -> Result<Parts> {
    let mut noted = Vec::new();
    let mut read_unchecked = || -> Result<Parts> {
        let columns_named = options.label.is_some()
            || options.client_column.is_some()
            || !options.ignore_columns.is_empty();
        if path == Path::new("digits") || path.is_dir() {
            ensure!(!columns_named, "these images have no columns to name; give a file to --data");
            return if path == Path::new("digits") { digits(options) } else { idx::read(path) };
        }
        let bytes = file::read(path)?;
        match bytes.as_slice() {
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => npz::read(bytes, options),
            [0x93, b'N', b'U', b'M', ..] => {
                bail!("an .npy file holds one array; save both with numpy.savez(path, x=x, y=y)")
            }
            [0, 0, 8..=14, ..] => bail!("this is one IDX file; name the folder that holds it"),
            _ => {
                let like = like.and_then(|part| part.heading.as_ref());
                Ok((table::read(&file::decode(bytes)?, options, like, &mut noted)?, None))
            }
        }
    };
    let parts = read_unchecked().and_then(|(train, test)| {
        Ok((train.checked(options)?, test.map(|test| test.checked(options)).transpose()?))
    });
    remarks.extend(noted.iter().map(|remark| format!("{}: {remark}", path.display())));
    parts.with_context(|| format!("cannot use {}", path.display()))
}

/// Reads a file of test samples, which need not name clients.
fn read_tests(
    path: &Path,
    options: &Options,
    like: Option<&Part>,
    remarks: &mut Vec<String>,
) -> Result<Part> {
    // Files without names must have the same layout, so there the clients' column stays.
    let mut options = options.clone();
    options.client_column.take_if(|column| column.parse::<usize>().is_err());
    let (whole, set_apart) = read(path, &options, like, remarks)?;
    Ok(set_apart.unwrap_or(whole))
}

fn digits(options: &Options) -> Result<Parts> {
    let options = Options { header: Some(false), decimal: None, ..options.clone() };
    let text = file::decode(file::inflate(DIGITS)?)?;
    let part = table::read(&text, &options, None, &mut Vec::new())?;
    Ok((Part { shape: Shape::Image(Volume { channels: 1, height: 8, width: 8 }), ..part }, None))
}

impl Part {
    fn checked(mut self, options: &Options) -> Result<Self> {
        let (samples, classes) = (self.labels.of_sample.len(), self.labels.names.len());
        ensure!(samples > 0 && self.shape.size() > 0, "it has no samples");
        ensure!(u32::try_from(samples).is_ok(), "it has more than {} samples", u32::MAX);
        ensure!(
            classes <= MAX_CLASSES && (classes <= 20 || classes * 2 <= samples),
            "its {samples} samples have {classes} different labels, which cannot be classes (at \
             most {MAX_CLASSES}, with two samples each on average); name the right column with --label"
        );
        if let Some(image) = options.image.map(Shape::Image) {
            let shape = self.shape;
            ensure!(image.size() == shape.size(), "--image says {image}, but a sample is {shape}");
            self.shape = image;
        }
        Ok(self)
    }

    fn select(&self, samples: &[usize]) -> Self {
        Self {
            shape: self.shape,
            features: self.features.select(samples, self.shape.size()),
            heading: self.heading.clone(),
            labels: self.labels.select(samples),
            owners: self.owners.as_ref().map(|owners| owners.select(samples)),
        }
    }
}

/// Splits `share` of each class off for testing. The run's seed has no say, so that runs compare
/// on one test set. Every class and every client keeps a sample to train on.
fn hold_out(all: Part, share: f64) -> Result<(Part, Part)> {
    let quota = |count: usize| ((count as f64 * share).round() as usize).min(count - 1);
    let mut wanted: Vec<usize> = all.labels.counts().into_iter().map(quota).collect();
    let mut owned = all.owners.as_ref().map(|owners| (&owners.of_sample, owners.counts()));
    let mut order: Vec<usize> = (0..all.labels.of_sample.len()).collect();
    Random::new(0, Purpose::TestSplit).shuffle(&mut order);
    let (mut test, mut train): (Vec<_>, Vec<_>) = order.into_iter().partition(|&sample| {
        let wanted = &mut wanted[all.labels.of_sample[sample] as usize];
        let left = owned.as_mut().map(|(owner, counts)| &mut counts[owner[sample] as usize]);
        let held_out = *wanted > 0 && left.as_deref() != Some(&1);
        if held_out {
            *wanted -= 1;
            if let Some(left) = left {
                *left -= 1;
            }
        }
        held_out
    });
    ensure!(
        !test.is_empty(),
        "none of the {} samples can be spared for testing; raise --test-fraction or give --test-data",
        train.len()
    );
    train.sort_unstable();
    test.sort_unstable();
    Ok((all.select(&train), all.select(&test)))
}
