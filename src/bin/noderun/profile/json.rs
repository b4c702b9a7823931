//! The rows of `--json`, which `summary.json` holds too.

use serde_json::{Map, Value, json};

use super::analysis::{Analysis, Clock, Device, Rank, Source};
use super::summary;

/// Whole microseconds as an integer, as traces write them.
fn micros(ns: i64) -> Value {
    if ns % 1000 == 0 { json!(ns / 1000) } else { json!(ns as f64 / 1000.0) }
}

/// The row of one rank.
pub fn rank(Rank { source, times }: &Rank) -> Value {
    let steps = times.steps.iter().map(|step| {
        json!({ "step": step.number, "ts_us": step.written.0, "dur_us": micros(step.written.1) })
    });
    let pairs: Map<_, _> = (times.pairs.0.iter())
        .map(|(name, t)| (name.clone(), json!({ "count": t.count, "total_us": micros(t.ns) })))
        .collect();
    json!({
        "rank": source.rank,
        "world_size": source.world_size,
        "host": host(source),
        "stage": source.stage,
        "files": source.files.iter().map(|file| file.path.to_string_lossy()).collect::<Vec<_>>(),
        "problem": source.problem,
        "cut_off": source.cut_off,
        "clock": clock(source.clock),
        "base_time_ns": source.base_ns,
        "events": source.events_by_phase.values().sum::<u64>(),
        "complete_events": source.events_by_phase.get("X").unwrap_or(&0),
        "events_by_phase": source.events_by_phase,
        "dropped_events": source.dropped_events,
        "steps": steps.collect::<Vec<_>>(),
        "device": times.device.map(device),
        "begin_end_spans": pairs,
        "compute_us": micros(times.shares.compute),
        "communication_us": micros(times.shares.communication),
        "waiting_us": micros(times.shares.waiting),
        "other_us": micros(times.shares.other),
        "collectives": times.arrivals.meetings,
        "arrived_last": times.arrivals.last,
        "peak_memory_bytes": times.peak_bytes,
    })
}

fn host(source: &Source) -> Option<&str> {
    Some(&*source.host).filter(|host| !host.is_empty())
}

fn clock(clock: Clock) -> Value {
    match clock {
        Clock::AsWritten => Value::Null,
        Clock::Measured(offset) => {
            json!({ "ahead_us": micros(offset.ahead_ns), "error_us": micros(offset.error_ns) })
        }
        Clock::Estimated { ahead_ns } => json!({ "ahead_us": micros(ahead_ns), "error_us": null }),
    }
}

fn device(device: Device) -> Value {
    json!({
        "span_us": micros(device.span),
        "idle_us": micros(device.idle),
        "compute_us": micros(device.compute),
        "non_compute_us": micros(device.non_compute),
        "comm_us": micros(device.communication),
        "overlap_us": micros(device.overlap),
        "overlap_pct": device.overlap_percent(),
    })
}

/// The last row: what is known about the job as a whole.
pub fn job(analysis: &Analysis) -> Value {
    let number = |&index: &usize| analysis.ranks[index].source.rank;
    let straggler = analysis.straggler.as_ref();
    let evidence = straggler.map(|straggler| {
        json!({
            "excess": straggler.excess,
            "own_us": micros(straggler.own_ns as i64),
            "peers_us": micros(straggler.peers_ns as i64),
            "steps": straggler.steps,
            "slow_steps": straggler.slow_steps,
            "also_slow": straggler.others.iter().map(number).collect::<Vec<_>>(),
        })
    });
    let stages = analysis.records.iter().flat_map(|records| records.fused());
    let stages = stages.map(|s| json!({ "stage": s.stage, "node": s.node, "rank": s.record.rank }));
    json!({
        "straggler": straggler.and_then(|straggler| number(&straggler.index)),
        "phase": straggler.and_then(|straggler| straggler.phase.as_ref()),
        "evidence": evidence,
        "verdict": summary::verdict(analysis).join(" "),
        "missing_ranks": analysis.missing_ranks(),
        "stages": stages.collect::<Vec<_>>(),
        "warnings": analysis.warnings,
    })
}

/// What the merged trace says about itself.
pub fn trace_notes(analysis: &Analysis) -> Value {
    let rank = |Rank { source, .. }: &Rank| {
        json!({
            "rank": source.rank,
            "host": host(source),
            "clock": clock(source.clock),
            "problem": source.problem,
        })
    };
    let ranks: Vec<_> = analysis.ranks.iter().map(rank).collect();
    json!({ "ranks": ranks, "missing_ranks": analysis.missing_ranks() })
}
