//! Traces that PyTorch, Ascend's profiler and Horovod wrote, against independent figures.

use crate::support::{noderun, outside_file};
use crate::{events, read_json, track_groups};

#[test]
#[ignore = "needs the traces under NODERUN_TEST_FILES"]
fn every_figure_is_as_expected_and_every_event_is_merged() {
    for set in ["dlrm-8-ranks", "kineto-single-files", "ascend", "horovod"] {
        let folder = outside_file(&format!("traces/{set}"));
        let outcome = noderun("profile --json --out out").arg(&folder).run().succeeds();
        let (rows, expected) = (outcome.json(), read_json(folder.join("expected.json")));
        let files = expected["files"].as_array().unwrap();
        assert_eq!(rows.len(), files.len() + 1, "{set}");
        assert_eq!(outcome.stderr.matches("warning").count(), 1, "only expected.json is skipped");

        for file in files {
            let path = folder.join(file["file"].as_str().unwrap());
            let row = rows.iter().find(|row| row["files"][0] == path.to_str().unwrap()).unwrap();
            for (figure, value) in file.as_object().unwrap().iter().filter(|f| f.0 != "file") {
                assert_eq!(&row[figure], value, "{figure} of {}", path.display());
            }
        }
        let merged = read_json(outcome.dir().join("out/trace.json"));
        assert_eq!(track_groups(&merged).len(), files.len());
        for phase in ["X", "B", "E", "s", "f", "i"] {
            let counts = files.iter().filter_map(|file| file["events_by_phase"][phase].as_u64());
            assert_eq!(
                events(&merged, "ph", phase).len() as u64,
                counts.sum::<u64>(),
                "{set} {phase}"
            );
        }
    }
}
