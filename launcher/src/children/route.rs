//! Where one output stream of a child goes, and the files among those places.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::console::Sink;
use super::lines::{Lines, MAX_LINE_BYTES};

/// The places for one stream.
#[derive(Default)]
pub struct Route {
    /// What goes in front of each line on the console, or `None` to keep the stream off it.
    pub tag: Option<String>,
    /// A file to which the stream is added as it is.
    pub copy: Option<PathBuf>,
    /// A file to which some of its lines are added.
    pub excerpt: Option<Excerpt>,
}

/// The lines that hold any of `needles`, each with `tag` in front.
pub struct Excerpt {
    pub path: PathBuf,
    pub tag: String,
    pub needles: Vec<String>,
}

impl Route {
    /// To the console alone, with no tag.
    pub(super) fn plain() -> Self {
        Self { tag: Some(String::new()), ..Self::default() }
    }

    pub(super) fn is_console_only(&self) -> bool {
        self.tag.is_some() && self.copy.is_none() && self.excerpt.is_none()
    }

    /// Opens its files, and adds the `log` that both of a child's streams share.
    pub(super) fn open_files(self, log: Option<Arc<Sink>>) -> io::Result<Vec<Outlet>> {
        let whole_lines = |sink| Outlet { sink, form: Form::Lines(Lines::new("")) };
        let mut outlets = Vec::from_iter(log.map(whole_lines));
        if let Some(path) = &self.copy {
            outlets.push(Outlet { sink: open_log(path)?, form: Form::Bytes });
        }
        if let Some(excerpt) = self.excerpt {
            let sink = open_log(&excerpt.path)?;
            outlets.push(Outlet { sink, form: Form::Excerpt { excerpt, line: Vec::new() } });
        }
        Ok(outlets)
    }
}

/// A file that a stream is written to.
pub(super) struct Outlet {
    pub sink: Arc<Sink>,
    form: Form,
}

enum Form {
    Bytes,
    Lines(Lines),
    Excerpt { excerpt: Excerpt, line: Vec<u8> },
}

impl Outlet {
    /// Writes the stream's next bytes. At its end, an unfinished line gets a newline if `terminate`.
    pub(super) fn write(&mut self, bytes: &[u8], is_end: bool, terminate: bool) -> io::Result<()> {
        self.sink.write(|screen| match &mut self.form {
            Form::Bytes => screen.output.extend(bytes),
            Form::Lines(lines) => {
                lines.push(bytes, screen);
                if is_end {
                    lines.finish(terminate, screen);
                }
            }
            Form::Excerpt { excerpt, line } => {
                for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
                    line.extend(piece);
                    if piece.ends_with(b"\n") || line.len() > MAX_LINE_BYTES {
                        excerpt.consider(&std::mem::take(line), &mut screen.output);
                    }
                }
                if is_end && !line.is_empty() {
                    excerpt.consider(line, &mut screen.output);
                }
            }
        })
    }
}

impl Excerpt {
    fn consider(&self, line: &[u8], output: &mut Vec<u8>) {
        let text = String::from_utf8_lossy(line);
        if self.needles.iter().any(|needle| text.contains(needle)) {
            output.extend(format!("{}{}\n", self.tag, text.trim_end_matches('\n')).as_bytes());
        }
    }
}

pub(super) fn open_log(path: &Path) -> io::Result<Arc<Sink>> {
    let open = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        File::options().append(true).create(true).open(path)
    };
    match open() {
        Ok(file) => Ok(Sink::new(path.display().to_string(), file, false)),
        Err(error) => Err(io::Error::other(format!("cannot write {}: {error}", path.display()))),
    }
}
