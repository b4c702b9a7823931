//! Saving and resuming runs, and model files.

use std::fs;
use std::path::{Path, PathBuf};

use noderun::Error;
use noderun::federated::{Fault, FedYogi, Metrics, Rounds, State, Tensors};

use crate::toy::{self, Toy, assert_says, fault_on_all, noise, result, run, usual};

fn with_memory<'a>() -> Rounds<'a, Toy> {
    usual().strategy(FedYogi::default()).dropout(0.1).setting("lr", 0.1)
}

fn files(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint-v1")
}

#[test]
fn a_resumed_run_ends_as_an_unbroken_one_does_from_any_ranks_disk() {
    let folder = tempfile::tempdir().unwrap();
    let saved = run(2, |_| with_memory().rounds(2).on_round(|_, state| Ok(state.save(&folder)?)));
    assert_eq!(files(folder.path()), ["checkpoint-000002.safetensors"]);
    let loaded = State::load(&folder).unwrap().unwrap();
    assert_eq!(loaded, saved);
    assert_eq!(loaded.settings()["lr"], "0.1");

    let older = run(1, |_| with_memory().rounds(1));
    let resumed = run(3, |node| {
        let state = [Some(&older), None, Some(&loaded)][node.rank()].cloned();
        with_memory().resume(state).on_round(|round, _| match round.number {
            3 | 4 => Ok(()),
            _ => Err("an old round was reported again".into()),
        })
    });
    assert_eq!(result(&resumed), result(&run(1, |_| with_memory())));
}

/// Also pins selection, seeds and arithmetic: a seed must keep its model in later versions.
#[test]
fn a_checkpoint_of_format_version_1_resumes() {
    let state = State::load(fixture()).unwrap().unwrap();
    let resumed = run(1, |_| with_memory().resume(state.clone()));
    assert_eq!(result(&resumed), result(&run(1, |_| with_memory())));
}

#[test]
fn a_late_writer_removes_nothing_newer_and_no_other_file() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(State::load(folder.path().join("absent")).unwrap(), None);
    fs::write(folder.path().join("checkpoint-best.safetensors"), "the user's").unwrap();
    for rounds in [3, 1] {
        run(1, |_| usual().rounds(rounds)).save(&folder).unwrap();
    }
    assert_eq!(State::load(&folder).unwrap().unwrap().rounds().len(), 3);
    assert_eq!(files(folder.path()).len(), 3);
}

#[test]
fn a_resume_with_other_settings_or_another_model_is_refused() {
    let state = State::load(fixture()).unwrap();
    let cases = [
        (with_memory().seed(1), "`seed` is 1, but was 7 in the run to resume"),
        (with_memory().setting("lr", 0.2), "`lr` is 0.2, but was 0.1"),
        (with_memory().setting("batch", 8), "`batch` is 8, but was missing"),
        (with_memory().strategy(FedYogi::default().tau(0.5)), "`strategy` is"),
        (with_memory().rounds(1), "`rounds` is 1, but must be at least 2"),
    ];
    for (rounds, phrase) in cases {
        assert_says(&rounds.resume(state.clone()).check().unwrap_err(), phrase);
    }
    let fault = fault_on_all(2, |node| {
        let mut toy = Toy { precise: vec![0.0], ..Toy::default() };
        let state = state.clone().filter(|_| node.rank() == 1);
        with_memory().resume(state).run(node, &mut toy, toy::train)
    });
    assert_says(
        &fault,
        "`precise` is parameter f64 [1] on rank 1 but parameter f64 [5] in the run",
    );
}

#[test]
fn a_damaged_checkpoint_is_refused_by_name_and_never_misread() {
    let name = "checkpoint-000002.safetensors";
    let (whole, state) = (fs::read(fixture().join(name)).unwrap(), State::load(fixture()).unwrap());
    let folder = tempfile::tempdir().unwrap();
    let load = |bytes: &[u8]| {
        fs::write(folder.path().join(name), bytes).unwrap();
        State::load(&folder)
    };

    let (mut noise, mut refused) = (noise(1), 0);
    let mut below = |bound: usize| (noise().abs() * bound as f64) as usize % bound;
    for trial in 0..1_500 {
        let mut bytes = whole.clone();
        match trial % 3 {
            0 => bytes.truncate(below(whole.len())),
            1 => bytes[below(whole.len())] ^= 1 << below(8),
            _ => bytes[below(700)] = b"0123456789[],\""[below(14)],
        }
        match load(&bytes) {
            Ok(loaded) => assert_eq!(loaded, state),
            Err(Error::Federated(Fault::Checkpoint { path, .. })) if path.ends_with(name) => {
                refused += 1
            }
            Err(other) => panic!("{other}"),
        }
    }
    assert!(refused > 1_400, "{refused}");
}

#[test]
fn a_metric_that_is_not_a_number_can_be_saved() {
    let folder = tempfile::tempdir().unwrap();
    let infinite = |_: &mut Toy, _| Ok(Metrics::new(1).mean("loss", f64::INFINITY));
    let state = run(2, |_| usual().evaluate(1, infinite));
    state.save(&folder).unwrap();
    assert_eq!(State::load(&folder).unwrap(), Some(state));
}

#[test]
fn a_model_file_keeps_names_kinds_shapes_and_bits() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint-1.safetensors");
    let mut tensors = Tensors::of(&Toy::default()).unwrap();
    tensors.parameter("empty", &[0_u8; 0]);
    tensors.save(&path).unwrap();
    assert_eq!(Tensors::load(&path).unwrap(), tensors);
    assert_says(&State::load(&folder).unwrap_err(), "is no checkpoint");
}
