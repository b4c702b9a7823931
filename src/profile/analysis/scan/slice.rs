//! Something that took time, whether one complete event or a begin and an end event tell of it.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::profile::analysis::activity::Step;
use crate::profile::analysis::intervals::Span;
use crate::profile::trace::{Event, text};

/// Begin events that nest deeper than this are left out.
const MAX_DEPTH: usize = 1024;
/// And so are those beyond this many that are open at once.
const MAX_STACKS: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct Slice<'a> {
    pub name: &'a str,
    pub category: &'a str,
    /// The start, as the file has it.
    pub ts: Option<&'a RawValue>,
    pub args: Option<&'a RawValue>,
    pub track: usize,
    pub span: Span,
}

impl<'a> Slice<'a> {
    /// The `args`, if they have the shape of `T`.
    pub fn args<T: Deserialize<'a>>(&self) -> Option<T> {
        serde_json::from_str(self.args?.get()).ok()
    }

    pub fn step(&self, number: u64) -> Step {
        Step { number, span: self.span, written: (text(self.ts).into(), self.span.1 - self.span.0) }
    }
}

/// A begin event.
pub struct Begun {
    name: String,
    category: String,
    ts: Option<Box<RawValue>>,
    args: Option<Box<RawValue>>,
    track: usize,
    start: i64,
}

impl Begun {
    /// The whole slice. Either event may hold the `args`.
    pub fn until<'a>(&'a self, end: &Event<'a>, end_ns: i64) -> Slice<'a> {
        Slice {
            name: &self.name,
            category: &self.category,
            ts: self.ts.as_deref(),
            args: self.args.as_deref().filter(|args| args.get() != "{}").or(end.args),
            track: self.track,
            span: (self.start, end_ns.max(self.start)),
        }
    }
}

/// The begin events that await their ends.
#[derive(Default)]
pub struct Open(HashMap<Owner, Stack>);

/// `B` and `E` nest within their track, and the asynchronous `b` and `e` within their id.
#[derive(PartialEq, Eq, Hash)]
enum Owner {
    Track(usize),
    Id { category: String, id: String },
}

#[derive(Default)]
struct Stack {
    begun: Vec<Begun>,
    /// How many more had no room.
    unlisted: u64,
}

impl Owner {
    fn of(event: &Event, track: usize) -> Self {
        match event.ph {
            "B" | "E" => Self::Track(track),
            _ => Self::Id {
                category: text(event.cat).into(),
                id: text(event.id.or(event.id2)).into(),
            },
        }
    }
}

impl Open {
    pub fn begin(&mut self, event: &Event, track: usize, start: i64) {
        let owner = Owner::of(event, track);
        if self.0.len() >= MAX_STACKS && !self.0.contains_key(&owner) {
            return;
        }
        let stack = self.0.entry(owner).or_default();
        if stack.begun.len() >= MAX_DEPTH {
            return stack.unlisted += 1;
        }
        stack.begun.push(Begun {
            name: event.name().into(),
            category: text(event.cat).into(),
            ts: event.ts.map(RawValue::to_owned),
            args: event.args.map(RawValue::to_owned),
            track,
            start,
        });
    }

    /// The begin event that `event` ends.
    pub fn end(&mut self, event: &Event, track: usize) -> Option<Begun> {
        let owner = Owner::of(event, track);
        let stack = self.0.get_mut(&owner)?;
        if stack.unlisted > 0 {
            stack.unlisted -= 1;
            return None;
        }
        let begun = stack.begun.pop();
        if stack.begun.is_empty() {
            self.0.remove(&owner);
        }
        begun
    }
}
