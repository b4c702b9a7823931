//! The results on stdout, for people and for DeepSpeed's users' scripts.

use noderun::iobench::{Direction, Setting};

use super::results::HostResults;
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
        for entry in &host.entries {
            let setting = tuple(entry.direction, &entry.setting);
            print(format_args!("{setting} = {:?}", entry.gib_per_s))?;
        }
    }
    Ok(())
}

fn tuple(direction: Direction, setting: &Setting) -> String {
    let Setting { threads, io_parallel, queue_depth, .. } = setting;
    let submit = if setting.single_submit { "single" } else { "block" };
    let overlap = if setting.overlap_events { "overlap" } else { "sequential" };
    let block_bytes = setting.block_size.bytes();
    format!(
        "('{direction}', '{submit}', '{overlap}', {threads}, {io_parallel}, {queue_depth}, {block_bytes})"
    )
}
