//! One round. It works on copies, and changes the state only after its last call.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use tracing::info_span;

use super::config::Assignment;
use super::marks::phase;
use super::runner::{EpochState, Runner};
use super::{Evaluate, Hooks, Summarise, Task};
use crate::fault::with_causes;
use crate::federated::agreement::fail_together;
use crate::federated::keyed::{Draws, Purpose};
use crate::federated::update::{Averager, BadNumber, MAX_SAMPLES, Overflow, Participation};
use crate::federated::{
    ClientReport, Fault, Metrics, Model, Outcome, RankReport, Round, Tensors, model,
};
use crate::profile::ROUNDS_TARGET;
use crate::{Group, Result};

/// What a rank tells the others at the end of a round.
#[derive(Serialize, Deserialize)]
struct RankResult {
    report: RankReport,
    seconds: f64,
    evaluations: Option<Parts>,
    validations: Option<Parts>,
}

/// Metrics by the number of a part or a client.
type Parts = Vec<(usize, Metrics)>;

impl<'a, M: Model + ?Sized> Runner<'a, '_, M> {
    pub fn run_round(&mut self, epoch: &mut EpochState<'_>) -> Result<()> {
        let (group, number) = (epoch.group, self.state.rounds().len() + 1);
        let _span = info_span!(target: ROUNDS_TARGET, "round", round = number).entered();
        let Assignment { own, untrained } =
            self.config.assign(number, &self.state.record.times, &epoch.position)?;

        let (trained, training_seconds) = timed(|| self.train_all(epoch, number, &own));
        let trained = self.agree(group, trained?)?;
        // The reporting rank got here without a fault, so it is done with the round before.
        self.reported = number - 1;

        let (next, averaging_seconds) = timed(|| self.average(epoch, number, &trained));
        let (model, memory) = next?;

        let tested = self.config.evaluation_share(number, &epoch.position);
        let validated = self.config.validation_share(number, &epoch.position);
        let ([evaluations, validations], evaluation_seconds) = timed(|| {
            [
                self.evaluate(&model, tested, "evaluate part", |hooks| &mut hooks.evaluate),
                self.evaluate(&model, validated, "validate client", |hooks| &mut hooks.validate),
            ]
        });

        let simulated = trained[group.rank()].iter().filter_map(|client| client.simulated_seconds);
        let report = RankReport {
            rank: self.node.rank(),
            clients: own.len(),
            training_seconds,
            averaging_seconds,
            evaluation_seconds,
            idle_seconds: 0.0,
            simulated_seconds: self
                .config
                .speeds
                .as_ref()
                .map(|_| simulated.fold(0.0, |a, b| a + b)),
        };
        let seconds = epoch.round_start.elapsed().as_secs_f64();
        let results =
            self.agree(group, RankResult { report, seconds, evaluations, validations })?;
        epoch.round_start = Instant::now();

        let clients = trained.into_iter().flatten().chain(untrained).collect();
        let round = combine(number, group, clients, results, &self.hooks.summarise);
        self.state.advance(round, model, memory);
        Ok(())
    }

    fn train_all(
        &mut self,
        epoch: &mut EpochState<'_>,
        round: usize,
        clients: &[usize],
    ) -> Result<Vec<ClientReport>> {
        let _phase = phase!(self, "train");
        let mut reports = Vec::with_capacity(clients.len());
        for &client in clients {
            // Work for a membership that has ended would only be redone.
            if self.fault.is_none() {
                epoch.group.check()?;
            }
            reports.extend(self.attempt(|this| this.train_one(&mut epoch.averager, round, client)));
        }
        Ok(reports)
    }

    fn train_one(
        &mut self,
        averager: &mut Averager,
        round: usize,
        client: usize,
    ) -> Result<ClientReport, Fault> {
        let (config, shared, rank) = (&self.config, &self.state.model, self.node.rank());
        let id = config.clients.id(client).into_owned();
        let _span = info_span!(target: ROUNDS_TARGET, "client", client = id.as_str()).entered();
        let _client = self.profiler.client(&id);
        let start = Instant::now();

        let seed = Draws::new(config.seed, Purpose::Training, round, client).word();
        let proximal_mu = config.strategy.proximal_mu();
        model::import(self.model, shared, rank)?;
        let task = Task { client, id: &id, round, seed, proximal_mu, shared };
        let metrics = (self.train)(self.model, &task).map_err(|error| {
            let message = with_causes(&error);
            Fault::Client { rank, client: id.clone(), round, message }
        })?;
        let samples = metrics.samples();
        if samples > MAX_SAMPLES {
            let problem = format!("it reports {samples} samples, and the limit is {MAX_SAMPLES}");
            return Err(Fault::BadWeight { rank, client: Some(id), problem });
        }

        let outcome = if samples == 0 {
            Outcome::Empty
        } else {
            let trained = model::export(self.model, rank)?;
            trained.pair_with(shared, || {
                [format!("after client `{id}` trained on rank {rank}"), "before".to_owned()]
            })?;
            match averager.add(shared, &trained, config.weight(samples)) {
                Ok(()) => Outcome::Averaged,
                Err(BadNumber { tensor, problem }) => {
                    let problem = format!("in round {round} {problem}");
                    let fault =
                        Fault::BadNumber { rank, client: Some(id.clone()), tensor, problem };
                    if !config.leave_out_bad_updates {
                        return Err(fault);
                    }
                    Outcome::LeftOut(Box::new(fault))
                }
            }
        };
        let speed = config.speeds.as_ref().map(|speeds| speeds.of(client, config.seed));
        let simulated_seconds = speed.map(|speed| samples as f64 / speed);
        let seconds = start.elapsed().as_secs_f64();
        let rank = Some(rank);
        Ok(ClientReport { client, id, outcome, rank, seconds, simulated_seconds, metrics })
    }

    /// The next model and strategy memory, given the clients that each rank `trained`.
    fn average(
        &self,
        epoch: &mut EpochState<'_>,
        round: usize,
        trained: &[Vec<ClientReport>],
    ) -> Result<(Tensors, Vec<f64>)> {
        let _phase = phase!(self, "average");
        let mut memory = self.state.memory.clone();
        if trained.iter().all(Vec::is_empty) {
            return Ok((self.state.model.clone(), memory));
        }
        let counts = trained.iter().map(|reports| averaged(reports).count()).collect();
        let weight = (trained.iter().flat_map(|reports| averaged(reports)))
            .map(|report| self.config.weight(report.metrics.samples()))
            .sum();
        if weight == 0 {
            return Err(fail_together(epoch.group, nobody_counts(round, trained)));
        }
        let (group, participation) =
            (epoch.group.with_label("data"), Participation { counts, weight });
        let step = |update: &mut [f64]| self.config.strategy.step(update, &mut memory);
        let next = epoch.averager.next_model(&group, &participation, &self.state.model, step)?;
        let diverged = |Overflow(tensor)| Fault::Diverged { round, tensor };
        let model = next.map_err(|overflow| fail_together(epoch.group, diverged(overflow)))?;
        Ok((model, memory))
    }

    /// Runs a `hook` on this rank's `share` of the parts, if the round has any.
    fn evaluate(
        &mut self,
        next: &Tensors,
        share: Option<Vec<usize>>,
        action: &str,
        hook: for<'h> fn(&'h mut Hooks<'a, M>) -> &'h mut Box<Evaluate<'a, M>>,
    ) -> Option<Parts> {
        let parts = share?;
        if parts.is_empty() {
            return Some(Parts::new());
        }
        let _phase = phase!(self, "evaluate");
        let rank = self.node.rank();
        self.attempt(|this| {
            let evaluate_part = |part| {
                // Each part starts afresh, so that it cannot matter which parts share a rank.
                model::import(this.model, next, rank)?;
                match hook(&mut this.hooks)(this.model, part) {
                    Ok(metrics) => Ok((part, metrics)),
                    Err(error) => Err(Fault::callback(rank, format!("{action} {part}"), &error)),
                }
            };
            parts.into_iter().map(evaluate_part).collect()
        })
    }
}

fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = Instant::now();
    (work(), start.elapsed().as_secs_f64())
}

fn averaged(reports: &[ClientReport]) -> impl Iterator<Item = &ClientReport> {
    reports.iter().filter(|report| report.outcome == Outcome::Averaged)
}

fn nobody_counts(round: usize, trained: &[Vec<ClientReport>]) -> Fault {
    let left_out = trained.iter().flatten().find_map(|report| match &report.outcome {
        Outcome::LeftOut(fault) => Some(fault),
        _ => None,
    });
    let reason = match left_out {
        Some(fault) => format!("every client with samples was left out, such as {fault}"),
        None => format!("no client of round {round} has samples; select more, or give each some"),
    };
    Fault::ZeroWeight { reason }
}

/// All ranks' parts in order. `None` if the round had none to share out.
fn in_order(shares: impl Iterator<Item = Option<Parts>>) -> Option<Parts> {
    let mut parts = Parts::new();
    for share in shares {
        parts.extend(share?);
    }
    parts.sort_unstable_by_key(|(part, _)| *part);
    Some(parts)
}

fn combine(
    number: usize,
    group: &Group,
    mut clients: Vec<ClientReport>,
    mut results: Vec<RankResult>,
    summarise: &Summarise<'_>,
) -> Round {
    clients.sort_unstable_by_key(|report| report.client);
    let seconds = results.iter().map(|result| result.seconds).fold(0.0, f64::max);
    let evaluations = in_order(results.iter_mut().map(|result| result.evaluations.take()));
    let validations = in_order(results.iter_mut().map(|result| result.validations.take()));
    let pool = |parts: &Parts| summarise(Metrics::combined(parts.iter().map(|(_, part)| part)));
    let mut ranks = Vec::with_capacity(results.len());
    for RankResult { report, .. } in results {
        let busy = report.training_seconds + report.averaging_seconds + report.evaluation_seconds;
        ranks.push(RankReport { idle_seconds: (seconds - busy).max(0.0), ..report });
    }
    Round {
        number,
        world_size: group.size(),
        epoch: group.epoch(),
        seconds,
        simulated_seconds: ranks.iter().filter_map(|rank| rank.simulated_seconds).reduce(f64::max),
        selected: clients.len(),
        averaged: averaged(&clients).count(),
        training: Metrics::combined(averaged(&clients).map(|report| &report.metrics)),
        evaluation: evaluations.as_ref().map(pool),
        evaluation_parts: (evaluations.into_iter().flatten())
            .map(|(part, metrics)| (part, summarise(metrics)))
            .collect(),
        validation: validations.as_ref().map(pool),
        ranks,
        clients,
    }
}
