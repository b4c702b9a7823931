//! LEAF's and CIFAR's files.

use super::*;

pub const LEAF: &str = r#"{"users": ["b", "a"], "num_samples": [1, 2], "user_data": {
    "b": {"x": [[1, 5]], "y": [1]}, "a": {"x": [[3, 5], [2.0, 5]], "y": [0, 1.0]}}}"#;

fn load_folder(files: &[(&str, &[u8])], words: &str) -> Result<Dataset> {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    Dataset::load(&Options { data: folder.path().into(), ..options(words) }, None)
}

/// A record whose red, green and blue planes are 0, 51 and 255.
fn record(labels: &[u8]) -> Vec<u8> {
    [labels, &[0; 1024], &[51; 1024], &[255; 1024]].concat()
}

#[test]
fn leafs_users_are_clients_across_its_files() {
    let more = LEAF.replace("\"a\"", "\"c\"");
    let files = [("train/0.json", LEAF), ("train/1.json", &more), ("test/0.json", LEAF)];
    let data = load_folder(&files.map(|(name, text)| (name, text.as_bytes())), "").unwrap();
    let owners = data.owners.unwrap();
    assert_eq!((owners.names.concat(), owners.of_sample), ("abc".into(), vec![0, 0, 1, 1, 2, 2]));
    assert_eq!((data.shape, data.test.labels), (Shape::Row(2), vec![0, 1, 1]));
    assert_refused(load(LEAF.replace("[1, 5]", "[1]"), ""), "user \"b\": x[0] has 1 values");
    assert_refused(load(LEAF.replace("[1, 5]", "\"to be\""), ""), "rows of numbers");
}

#[test]
fn cifar_10_is_read_with_the_names_of_its_classes() {
    let load = |second: &[u8]| {
        let files = [
            ("data_batch_1.bin", &record(&[1])[..]),
            ("data_batch_2.bin", second),
            ("test_batch.bin", &record(&[1])),
            ("batches.meta.txt", b"airplane\nautomobile\n\n"),
        ];
        load_folder(&files, "")
    };
    let data = load(&record(&[0])).unwrap();
    assert_eq!(data.shape, Shape::Image(Volume { channels: 3, height: 32, width: 32 }));
    assert_eq!(features(&data.test, 3072), [[0.0; 1024], [0.2; 1024], [1.0; 1024]].concat());
    assert_eq!(
        (data.classes.join(" "), data.train.labels),
        ("airplane automobile".into(), vec![1, 0])
    );
    assert_refused(load(&record(&[])), "data_batch_2.bin is truncated");
    assert_refused(load(&record(&[7])), "data_batch_2.bin, record 1: there is no class 7");
    assert_refused(load_folder(&[("data_batch_1", b"")], ""), "binary version");
}

#[test]
fn cifar_100_has_fine_and_coarse_classes() {
    let records = [record(&[19, 99]), record(&[2, 10])].concat();
    let classes = |words| load_folder(&[("train.bin", &records), ("test.bin", &records)], words);
    assert_eq!(classes("").unwrap().classes, ["10", "99"]);
    assert_eq!(classes("label=coarse").unwrap().classes, ["2", "19"]);
}
