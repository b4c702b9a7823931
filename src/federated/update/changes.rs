//! The difference between two models' floats, as one vector.

use multiversion::multiversion;

use super::{BadNumber, Overflow, fixed_point};
use crate::federated::Tensors;
use crate::federated::scalar::{Float, Values, first_false, with_floats};
use crate::federated::tensors::Kind;

/// How many changes are worked out at a time: few enough to stay in the nearest cache.
const BLOCK: usize = 1024;

pub(super) fn floats(model: &Tensors, kind: Kind) -> impl Iterator<Item = (&str, &Values)> {
    let wanted = model.iter().filter(move |(_, t)| t.kind == kind && t.values.holds_floats());
    wanted.map(|(name, tensor)| (name, &tensor.values))
}

/// Requires each change from `shared` to `trained` to be smaller than `limit`.
pub(super) fn check(shared: &Tensors, trained: &Tensors, limit: f64) -> Result<(), BadNumber> {
    pairs(shared, trained).try_for_each(|(name, old, new)| {
        with_floats!(new, |new| check_tensor(new, paired(old), limit), Ok(()))
            .map_err(|problem| BadNumber { tensor: name.to_owned(), problem })
    })
}

/// Hands `trained` minus `shared` to `take`, a block at a time, with the block's position.
pub(super) fn measure(shared: &Tensors, trained: &Tensors, mut take: impl FnMut(usize, &[f64])) {
    let (mut buffer, mut position) = ([0.0; BLOCK], 0);
    for (_, old, new) in pairs(shared, trained) {
        for start in (0..new.len()).step_by(BLOCK) {
            let block = &mut buffer[..BLOCK.min(new.len() - start)];
            with_floats!(new, |new| subtract(&new[start..], &paired(old)[start..], block), ());
            take(position, block);
            position += block.len();
        }
    }
}

/// Each tensor of floats, with its old and its new values.
fn pairs<'a>(
    shared: &'a Tensors,
    trained: &'a Tensors,
) -> impl Iterator<Item = (&'a str, &'a Values, &'a Values)> {
    let of_kind = move |kind| floats(shared, kind).zip(floats(trained, kind));
    Kind::ALL.into_iter().flat_map(of_kind).map(|((name, old), (_, new))| (name, old, new))
}

fn paired<T: Float>(old: &Values) -> &[T] {
    T::peel(old).expect("the models were paired")
}

#[inline(always)]
fn difference<T: Float>(new: T, old: T) -> f64 {
    let (new, old) = (new.widen(), old.widen());
    // A constant may be infinite, as in an attention mask.
    if new == old { 0.0 } else { new - old }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn subtract<T: Float>(new: &[T], old: &[T], changes: &mut [f64]) {
    for ((change, &new), &old) in changes.iter_mut().zip(new).zip(old) {
        *change = difference(new, old);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn check_tensor<T: Float>(new: &[T], old: &[T], limit: f64) -> Result<(), String> {
    let fits = new.iter().zip(old).map(|(&new, &old)| difference(new, old).abs() < limit);
    let Some(at) = first_false(fits) else { return Ok(()) };
    let (value, change) = (new[at].widen(), difference(new[at], old[at]));
    let what = if value.is_finite() {
        format!("changed by {change:.3e} at element {at}, past the limit of ±{limit:.3e}")
    } else {
        format!("holds {value} at element {at}")
    };
    Err(format!("{what}; lower the learning rate, or check the client's data"))
}

/// Adds `changes` to `model`.
pub(super) fn apply(model: &mut Tensors, mut changes: &[f64]) -> Result<(), Overflow> {
    for kind in Kind::ALL {
        for (name, tensor) in model.by_name.iter_mut().filter(|(_, tensor)| tensor.kind == kind) {
            let fits =
                with_floats!(&mut tensor.values, |values| add(values, changes, kind), continue);
            if !fits {
                return Err(Overflow(name.clone()));
            }
            changes = &changes[tensor.values.len()..];
        }
    }
    Ok(())
}

/// Whether every value that changed is still finite.
fn add<T: Float>(values: &mut [T], changes: &[f64], kind: Kind) -> bool {
    let mut fits = true;
    for (value, &change) in values.iter_mut().zip(changes) {
        let old = value.widen();
        let new = old + change;
        // A variance that every client brought to 0 must not be rounded to just below it.
        let rounding = 4.0 * f64::EPSILON * old.abs() + fixed_point::UNIT;
        let vanishes = kind == Kind::Buffer && change != 0.0 && new.abs() <= rounding;
        *value = T::narrow(if vanishes { 0.0 } else { new });
        fits &= (change == 0.0) | (value.widen().abs() <= T::LARGEST);
    }
    fits
}
