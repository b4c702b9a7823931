//! The results on stdout, for people and for DeepSpeed's users' scripts.

use noderun::iobench::Setting;
use noderun_actors::iobench::Dialect;

use super::results::{Entry, HostResults};
use super::tables;
use crate::output::{print, printable};

const ROWS_FOR_ONE_HOST: usize = 32;
const ROWS_FOR_EACH_OF_MANY: usize = 5;

pub fn print_results(hosts: &[HostResults]) -> anyhow::Result<()> {
    if let [host] = hosts {
        return print_host(host, ROWS_FOR_ONE_HOST);
    }
    for host in hosts {
        print(format_args!("Host {}", printable(&host.name)))?;
        print_host(host, ROWS_FOR_EACH_OF_MANY)?;
        print("")?;
    }
    print(tables::hosts(hosts).for_terminal(usize::MAX))
}

fn print_host(host: &HostResults, max_rows: usize) -> anyhow::Result<()> {
    print(tables::ranking(host).for_terminal(max_rows))?;
    if let more @ 1.. = host.ranking.places.len().saturating_sub(max_rows) {
        print(format_args!("... and {more} more in the report"))?;
    }
    print("")?;
    for remark in tables::certainty(host).into_iter().chain(tables::cautions(host)) {
        print(printable(&remark))?;
    }
    let Some(aio_block) = tables::aio_block(host) else { return Ok(()) };
    let speed = |direction| Some(format!("{direction} = {:5.2}", host.best_speed(direction)?));
    let speeds: Vec<_> = host.directions().into_iter().filter_map(speed).collect();
    // DeepSpeed's line, where GB means GiB.
    print(format_args!("Best performance (GB/sec): {}\n{aio_block}", speeds.join(", ")))
}

/// DeepSpeed's summary: a Python tuple of each log's setting, and its speed.
pub fn print_metric(hosts: &[HostResults]) -> anyhow::Result<()> {
    for host in hosts {
        if hosts.len() > 1 {
            print(format_args!("Host {}", printable(&host.name)))?;
        }
        let mut entries: Vec<_> = host.entries.iter().collect();
        if entries.iter().all(|entry| entry.dialect == Dialect::NvmeTune) {
            // In the order of that dialect's tuples.
            entries.sort_by_key(|Entry { setting, .. }| {
                let Setting { single_submit, overlap_events, threads, queue_depth, .. } = *setting;
                (single_submit, !overlap_events, threads, queue_depth, setting.block_size.bytes())
            });
        }
        for entry in entries {
            print(format_args!("{} = {:?}", tuple(entry), entry.gib_per_s))?;
        }
    }
    Ok(())
}

fn tuple(Entry { direction, setting, dialect, .. }: &Entry) -> String {
    let Setting { threads, io_parallel, queue_depth, .. } = setting;
    let submit = if setting.single_submit { "single" } else { "block" };
    let overlap = if setting.overlap_events { "overlap" } else { "sequential" };
    let block_bytes = setting.block_size.bytes();
    let sizes = match dialect {
        Dialect::AioBench => format!("{threads}, {io_parallel}, {queue_depth}, {block_bytes}"),
        Dialect::NvmeTune => format!("'ftd{threads}', {queue_depth}, {block_bytes}, {io_parallel}"),
    };
    format!("('{direction}', '{submit}', '{overlap}', {sizes})")
}
