//! The difference between two models' floats, as one vector.

use multiversion::multiversion;

use super::{BadNumber, fixed_point};
use crate::federated::Tensors;
use crate::federated::scalar::{Float, Values, first_failing, with_floats};
use crate::federated::tensors::Kind;

const ORDER: [Kind; 2] = [Kind::Parameter, Kind::Buffer];

pub(super) fn floats(model: &Tensors, kind: Kind) -> impl Iterator<Item = (&str, &Values)> {
    let wanted = model.iter().filter(move |(_, t)| t.kind == kind && t.values.holds_floats());
    wanted.map(|(name, tensor)| (name, &tensor.values))
}

/// Sets `changes` to `trained` minus `shared`, each of which must be smaller than `limit`.
pub(super) fn measure(
    shared: &Tensors,
    trained: &Tensors,
    limit: f64,
    mut changes: &mut [f64],
) -> Result<(), BadNumber> {
    let pairs = ORDER.into_iter().flat_map(|kind| floats(shared, kind).zip(floats(trained, kind)));
    for ((name, old), (_, new)) in pairs {
        let own;
        (own, changes) = changes.split_at_mut(old.len());
        with_floats!(new, |new| subtract(new, old, limit, own), Ok(()))
            .map_err(|problem| BadNumber { tensor: name.to_owned(), problem })?;
    }
    Ok(())
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn subtract<T: Float>(
    new: &[T],
    old: &Values,
    limit: f64,
    changes: &mut [f64],
) -> Result<(), String> {
    let old = T::peel(old).expect("the models were paired");
    for ((change, new), old) in changes.iter_mut().zip(new).zip(old) {
        let (new, old) = (new.widen(), old.widen());
        // A constant may be infinite, as in an attention mask.
        *change = if new == old { 0.0 } else { new - old };
    }
    let Some(at) = first_failing(changes, |change| change.abs() < limit) else { return Ok(()) };
    let (value, change) = (new[at].widen(), changes[at]);
    let what = if value.is_finite() {
        format!("changed by {change:.3e} at element {at}, past the limit of ±{limit:.3e}")
    } else {
        format!("holds {value} at element {at}")
    };
    Err(format!("{what}; lower the learning rate, or check the client's data"))
}

/// Adds `changes` to `model`. The error names a tensor that overflows.
pub(super) fn apply(model: &mut Tensors, mut changes: &[f64]) -> Result<(), String> {
    for kind in ORDER {
        for (name, tensor) in model.by_name.iter_mut().filter(|(_, tensor)| tensor.kind == kind) {
            let fits =
                with_floats!(&mut tensor.values, |values| add(values, changes, kind), continue);
            if !fits {
                return Err(name.clone());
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
