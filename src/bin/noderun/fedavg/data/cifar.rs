//! A folder with the binary version of CIFAR-10 or CIFAR-100.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::names::Collector;
use super::part::{Part, Parts};
use super::{Features, Shape, Volume, file};
use crate::output::file_name;

const IMAGE: Volume = Volume { channels: 3, height: 32, width: 32 };

/// A record is its label bytes and then its image, channels first.
struct Format {
    /// How the names of the training files and the test files begin.
    stems: [&'static str; 2],
    label_bytes: usize,
    /// Which of the label bytes is used.
    label: usize,
    classes: usize,
    /// The file that lists the classes' names, a line each.
    names: &'static str,
}

const TEN: Format = Format {
    stems: ["data_batch_", "test_batch."],
    label_bytes: 1,
    label: 0,
    classes: 10,
    names: "batches.meta.txt",
};
const FINE: Format = Format {
    stems: ["train.", "test."],
    label_bytes: 2,
    label: 1,
    classes: 100,
    names: "fine_label_names.txt",
};
const COARSE: Format = Format { label: 0, classes: 20, names: "coarse_label_names.txt", ..FINE };

/// `None` if the folder has no such files. `label` chooses between CIFAR-100's two sets of classes.
pub fn read(folder: &Path, label: Option<&str>) -> Result<Option<Parts>> {
    let has = |name: &str| folder.join(name).is_file();
    let format = match label {
        None if has("data_batch_1.bin") => TEN,
        None | Some("fine") if has("train.bin") => FINE,
        Some("coarse") if has("train.bin") => COARSE,
        Some(_) if has("train.bin") => bail!("CIFAR-100 has --label fine and --label coarse"),
        _ if has("data_batch_1") || (has("train") && has("meta")) => {
            bail!("this is CIFAR's Python version, which holds pickles; fetch its binary version")
        }
        _ => return Ok(None),
    };
    let names = if has(format.names) {
        let text = file::read(&folder.join(format.names)).and_then(file::decode);
        text.context(format.names)?.lines().map(str::to_owned).collect()
    } else {
        Vec::from_iter((0..format.classes).map(|class| class.to_string()))
    };
    let files = file::list(folder)?;
    let [train, test] = format.stems.map(|stem| format.part(&files, stem, &names));
    Ok(Some((train?, Some(test?).filter(|test| test.len() > 0))))
}

impl Format {
    fn part(&self, files: &[PathBuf], stem: &str, names: &[String]) -> Result<Part> {
        let (mut pixels, mut labels) = (Vec::new(), Collector::default());
        let size = self.label_bytes + IMAGE.size();
        for path in files {
            let name = file_name(path);
            if !name.starts_with(stem) || !name.ends_with(".bin") {
                continue;
            }
            let bytes = file::read(path).with_context(|| name.clone())?;
            ensure!(
                !bytes.is_empty() && bytes.len().is_multiple_of(size),
                "{name} is truncated or damaged: it is not made of records of {size} bytes; fetch it again"
            );
            pixels.reserve_exact(bytes.len());
            for (index, record) in bytes.chunks_exact(size).enumerate() {
                let place = || format!("{name}, record {}", index + 1);
                let class = usize::from(record[self.label]);
                let class = names.get(class).with_context(|| format!("there is no class {class}"));
                labels.push(class.with_context(place)?).with_context(place)?;
                pixels.extend_from_slice(&record[self.label_bytes..]);
            }
        }
        Ok(Part::of_array(Shape::Image(IMAGE), Features::Bytes(pixels), labels.names, None))
    }
}
