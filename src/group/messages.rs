//! Tagged messages from one rank to another.
//!
//! Each direction between two ranks is a channel of its own, so messages wait neither for the
//! group's collectives nor for each other.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::Group;
use super::call::{Call, Kind, header, mix};
use super::channel::Channel;
use super::guard::CallGuard;
use crate::buffer::{Packed, elements};
use crate::collectives::algorithms::Request;
use crate::collectives::element::sealed::Typed;
use crate::collectives::schedule::{Action, Step};
use crate::{Buffer, BufferMut, Error, Result};

/// Bytes from one sender that may wait here because a later message was asked for first.
const MAX_HELD_BYTES: usize = 256 << 20;
const SENDER: usize = 0;
const RECEIVER: usize = 1;

/// A message's tag, element type and length in bytes.
type Envelope = [u64; 3];

/// By sender and receiver.
pub(super) type Routes = Mutex<HashMap<(usize, usize), Arc<Route>>>;

pub(super) struct Route {
    channel: Channel,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    messages: VecDeque<(Envelope, Vec<u8>)>,
    bytes: usize,
}

impl Group {
    /// Sends a buffer to rank `to`. Messages with one tag arrive in order.
    ///
    /// It returns once the link has taken the bytes, which for a large buffer is when the peer
    /// receives them. Two ranks that swap large buffers should [`start`](Self::start) their sends.
    #[track_caller]
    pub fn send<B: Buffer + ?Sized>(&self, buffer: &B, to: usize, tag: u64) -> Result<()> {
        let view = buffer.as_buffer_view();
        let call = self.call(Kind::Send).on(B::Element::DTYPE, view.shape());
        let mut envelope = envelope(&call, tag).map(u64::to_le);
        let step = |action, len| Some(Step { action, peer: RECEIVER, range: 0..len });
        let request = Request::Steps([
            step(Action::Send, size_of::<Envelope>()),
            step(Action::SendInput, call.bytes()),
        ]);
        let route = self.route(self.rank(), to)?;
        self.on_route(&route, &call, |guard| {
            let (input, envelope) = (elements(&view), bytemuck::bytes_of_mut(&mut envelope));
            guard.exchange(&request, 1, bytemuck::cast_slice(&input), envelope)
        })
    }

    /// Fills a buffer with the next message from rank `from` that has this tag.
    ///
    /// Earlier messages with other tags are held for later, up to 256 MiB from each sender. If the
    /// element type or the length differs, that is an [`Error::Invalid`] and the message is kept.
    ///
    /// ```
    /// noderun::local(2, |node| {
    ///     let (world, mut received) = (node.world(), [0u32; 2]);
    ///     world.send(&[node.rank() as u32, 7], 1 - node.rank(), 0)?;
    ///     world.receive(&mut received, 1 - node.rank(), 0)?;
    ///     assert_eq!(received, [1 - node.rank() as u32, 7]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), noderun::Error>(())
    /// ```
    #[track_caller]
    pub fn receive<B: BufferMut + ?Sized>(
        &self,
        buffer: &mut B,
        from: usize,
        tag: u64,
    ) -> Result<()> {
        let mut packed = Packed::new(buffer.as_buffer_view_mut());
        let call = self.call(Kind::Receive).on(B::Element::DTYPE, packed.shape());
        let (route, wanted) = (self.route(from, self.rank())?, envelope(&call, tag));
        let mut held = route.held.lock();
        while !held.take(wanted, packed.bytes(), from)?
            && !self.on_route(&route, &call, |guard| {
                held.read_next(guard, wanted, packed.bytes(), from)
            })?
        {
            // That message may be what another thread is waiting for.
            MutexGuard::bump(&mut held);
        }
        packed.write_back();
        Ok(())
    }

    fn on_route<T>(
        &self,
        route: &Route,
        call: &Call,
        body: impl FnOnce(&mut CallGuard) -> Result<T>,
    ) -> Result<T> {
        self.perform_on(&route.channel, call, "direct", |guard| {
            // The receiver cannot know the arguments yet; the envelope carries them.
            guard.header = Some(header(route.channel.id, guard.number, 0));
            body(guard)
        })
    }

    fn route(&self, from: usize, to: usize) -> Result<Arc<Route>> {
        self.check_rank("peer", from.max(to))?;
        if from == to {
            return Err(Error::invalid(format!("rank {from} cannot send a message to itself")));
        }
        let mut routes = self.state.routes.lock();
        if let Some(route) = routes.get(&(from, to)) {
            return Ok(route.clone());
        }
        let group = &self.state.channel;
        let id = mix(mix(mix(group.id.group, 1), from as u64), to as u64);
        let ends = vec![group.members[from].clone(), group.members[to].clone()];
        let place = format!(" from rank {} to rank {}", self.members()[from], self.members()[to]);
        let route = Arc::new(Route {
            channel: Channel::new(&group.epoch, id, ends, false, place)?,
            held: Mutex::default(),
        });
        routes.insert((from, to), route.clone());
        Ok(route)
    }
}

fn envelope(call: &Call, tag: u64) -> Envelope {
    [tag, call.dtype.map_or(0, |dtype| dtype as u64), call.bytes() as u64]
}

impl Held {
    /// Fills `buffer` from a held message, if one has the tag.
    fn take(&mut self, wanted: Envelope, buffer: &mut [u8], from: usize) -> Result<bool> {
        let Some(index) = self.messages.iter().position(|(envelope, _)| envelope[0] == wanted[0])
        else {
            return Ok(false);
        };
        let (envelope @ [tag, dtype, bytes], message) = &self.messages[index];
        if *envelope != wanted {
            let types = if *dtype == wanted[1] { "" } else { " of another element type" };
            return Err(Error::invalid(format!(
                "the message with tag {tag} from rank {from} has {bytes} bytes{types}, and this buffer {}; receive it into one like the sender's",
                wanted[2]
            )));
        }
        buffer.copy_from_slice(message);
        self.bytes -= size_of::<Envelope>() + message.len();
        self.messages.remove(index);
        Ok(true)
    }

    /// Reads one message: into `buffer` if it is the wanted one, else to be held.
    fn read_next(
        &mut self,
        guard: &mut CallGuard,
        wanted: Envelope,
        buffer: &mut [u8],
        from: usize,
    ) -> Result<bool> {
        let read = |guard: &mut CallGuard, into: &mut [u8]| {
            guard.exchange(&Request::step(Action::Receive, SENDER, into.len()), 1, &[], into)
        };
        let mut envelope = Envelope::default();
        read(guard, bytemuck::bytes_of_mut(&mut envelope))?;
        let envelope @ [tag, _, bytes] = envelope.map(u64::from_le);
        if envelope == wanted {
            return read(guard, buffer).map(|()| true);
        }
        self.bytes = (self.bytes + size_of::<Envelope>()).saturating_add(bytes as usize);
        if self.bytes > MAX_HELD_BYTES {
            return Err(guard.abandon(Error::invalid(format!(
                "a receive of {} bytes with tag {} met a message of {bytes} bytes with tag {tag} from rank {from}, and at most 256 MiB can be held back; receive in the order of sending",
                wanted[2], wanted[0]
            ))));
        }
        let mut message = vec![0; bytes as usize];
        read(guard, &mut message)?;
        self.messages.push_back((envelope, message));
        Ok(false)
    }
}
