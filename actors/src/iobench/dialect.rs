//! DeepSpeed's two sweep scripts, and how each names its logs.

use std::str::FromStr;

use super::setting::{Direction, Setting};

/// The script of DeepSpeed's whose log names and defaults a sweep follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    /// `aio_bench_perf_sweep.py`, with logs such as `read_block_overlap_t1_p8_d32_bs256K.txt`.
    AioBench,
    /// `ds_nvme_tune`, which replaced it, with `read_block_overlap_ftd1_d32_bs256K_p8.txt`.
    NvmeTune,
}

impl FromStr for Dialect {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match &*name.replace('-', "_") {
            "aio_bench" => Ok(Self::AioBench),
            "ds_nvme_tune" => Ok(Self::NvmeTune),
            _ => Err("the dialects are aio_bench and ds_nvme_tune"),
        }
    }
}

impl Dialect {
    /// The name of the log of a run.
    pub fn log_name(self, direction: Direction, setting: &Setting) -> String {
        if self == Self::AioBench {
            return setting.log_name(direction);
        }
        let Setting { threads, io_parallel, queue_depth, block_size, .. } = setting;
        let (submit, overlap) = setting.switch_names();
        let mut block = block_size.to_string();
        if block.ends_with('G') {
            // DeepSpeed's summary knows only K and M.
            block = format!("{}M", block_size.bytes() >> 20);
        }
        // It counts its workers as entries of a map from folders to devices.
        let workers = format!("ftd{threads}");
        format!(
            "{direction}_{submit}_{overlap}_{workers}_d{queue_depth}_bs{block}_p{io_parallel}.txt"
        )
    }

    /// The dialect of a log's name, if [`Setting::from_log_name`] reads it.
    pub fn of_log(name: &str) -> Self {
        if name.contains("_ftd") { Self::NvmeTune } else { Self::AioBench }
    }
}
