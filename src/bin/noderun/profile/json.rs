//! The rows of `--json`, which `summary.json` holds too.

use noderun::internal::analysis::{Device, Rank};
use noderun::internal::show::micros;
use noderun::profile::Analysis;
use serde_json::{Map, Value, json};

use super::summary;

/// The row of one rank.
pub fn rank(Rank { source, times, .. }: &Rank) -> Value {
    let steps = times.steps.iter().map(|step| {
        json!({ "step": step.number, "ts_us": step.written.0, "dur_us": micros(step.written.1) })
    });
    let pairs: Map<_, _> = (times.totals.pairs.0.iter())
        .map(|(name, t)| (name.clone(), json!({ "count": t.count, "total_us": micros(t.ns) })))
        .collect();
    json!({
        "rank": source.rank,
        "world_size": source.world_size,
        "host": source.known_host(),
        "stage": source.stage,
        "files": source.files.iter().map(|file| file.path.to_string_lossy()).collect::<Vec<_>>(),
        "problem": source.problem,
        "cut_off": source.cut_off,
        "clock": source.clock.to_json(),
        "base_time_ns": source.base_ns,
        "events": source.events_by_phase.values().sum::<u64>(),
        "complete_events": source.events_by_phase.get("X").unwrap_or(&0),
        "events_by_phase": source.events_by_phase,
        "dropped_events": source.dropped_events,
        "steps": steps.collect::<Vec<_>>(),
        "device": times.device.map(device),
        "unknown_device_us": micros(times.unknown_ns),
        "begin_end_spans": pairs,
        "compute_us": micros(times.shares.compute),
        "communication_us": micros(times.shares.communication),
        "waiting_us": micros(times.shares.waiting),
        "other_us": micros(times.shares.other),
        "collectives": times.arrivals.collectives,
        "arrived_last": times.arrivals.last,
        "peak_memory_bytes": times.peak_bytes,
    })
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
    let straggler = analysis.straggler.as_ref();
    let evidence = straggler.map(|straggler| {
        json!({
            "excess": straggler.excess,
            "own_us": micros(straggler.own_ns as i64),
            "peers_us": micros(straggler.peers_ns as i64),
            "steps": straggler.steps,
            "slow_steps": straggler.slow_steps,
            "steady": straggler.is_steady,
            "cost": straggler.cost,
            "also_slow": straggler.also_slow,
        })
    });
    let stalls = analysis.stalls.as_ref();
    let client = straggler.map(|straggler| &straggler.client).or(stalls.map(|s| &s.client));
    let network = (analysis.network.as_ref())
        .map(|network| json!({ "share": network.share, "reached_last": network.reached_last }));
    let stages = analysis.records.iter().flat_map(|records| records.fused());
    let stages = stages.map(|s| json!({ "stage": s.stage, "node": s.node, "rank": s.record.rank }));
    json!({
        "straggler": straggler.map(|straggler| straggler.rank),
        "phase": straggler.and_then(|straggler| straggler.phase.as_ref()),
        "client": client,
        "evidence": evidence,
        "stalls": stalls.map(|stalls| json!({ "count": stalls.count, "cost": stalls.cost })),
        "network": network,
        "verdict": summary::verdict(analysis).join(" "),
        "missing_ranks": analysis.missing_ranks(),
        "stages": stages.collect::<Vec<_>>(),
        "warnings": analysis.warnings,
    })
}
