//! Before the first roster: applying to a job, or founding it.

use std::collections::BTreeMap;
use std::sync::Arc;

use noderun_transport::{Contact, NodeId};

use super::message::{Claim, JoinRequest, Message, Report};
use super::seating::{self, Unfounded};
use super::{Membership, Output, lost, resigned};
use crate::Failure;
use crate::units::show_duration;

/// Where this node has applied.
#[derive(Default)]
pub(super) struct Application {
    /// Each with where it listens, if this node was redirected there.
    sent_to: BTreeMap<NodeId, Option<Arc<Contact>>>,
    /// For a child, the one node that it applies to.
    launcher: Option<NodeId>,
    /// Why the rendezvous has not answered.
    unanswered: Option<String>,
}

impl Application {
    pub fn contact_of(&self, node: NodeId) -> Option<Arc<Contact>> {
        self.sent_to.get(&node)?.clone()
    }

    pub fn launcher(&self) -> Option<NodeId> {
        self.launcher
    }
}

impl Membership {
    /// The rendezvous could not be reached, for this reason. It is tried again meanwhile.
    pub fn unanswered(&mut self, reason: String) {
        self.application.unanswered = Some(reason);
    }

    pub(super) fn apply_to(&mut self, node: NodeId, contact: Option<Arc<Contact>>) {
        if self.is_child() {
            self.application.launcher = Some(node);
        }
        let known = self.application.sent_to.entry(node).or_default();
        *known = contact.or(known.take());
        self.send(node, Message::Apply(self.me.clone()));
    }

    pub(super) fn repeat_application(&mut self) {
        let sent_to = self.application.sent_to.keys().copied();
        let nodes: Vec<NodeId> =
            sent_to.filter(|_| self.roster.is_none() && !self.is_over()).collect();
        nodes.into_iter().for_each(|node| self.apply_to(node, None));
    }

    pub(super) fn hear_answer(&mut self, from: NodeId, answer: Message) {
        match answer {
            Message::Wait(missing) => self.told = (Some(from), missing),
            Message::Redirect(to, contact)
                if to != self.me.id && self.application.contact_of(to).is_none() =>
            {
                self.apply_to(to, Some(contact));
            }
            Message::Refuse(reason) => {
                self.give_up(Failure::Setup(format!("the job refused this node: {reason}")))
            }
            _ => {}
        }
    }

    pub(super) fn reconsider_joining(&mut self) {
        self.screen_applicants();
        self.try_to_found();
        if self.roster.is_some() {
            return;
        }
        if let Some(how) =
            self.application.launcher.and_then(|launcher| self.liveness.suspicion(launcher))
        {
            let failure =
                Failure::Lost { who: "this rank's launcher".into(), ranks: Vec::new(), how };
            return self.give_up(failure);
        }
        // A launcher knows that the ranks it waits for are alive, perhaps still loading their data.
        let is_supervised = self.is_child() && self.told.0.is_some();
        let timeout =
            if is_supervised { self.settings.call_timeout() } else { self.settings.join_timeout() };
        let waited = self.liveness.now();
        if waited >= timeout {
            let advice = match is_supervised {
                true => "Check that every rank joins the job",
                false => {
                    "Check that all were started with the same --rendezvous and secret, and that no firewall blocks UDP on that port"
                }
            };
            let (time, state) = (show_duration(timeout), self.joining_state());
            self.give_up(Failure::Join(format!(
                "gave up after {time}: {state}. {advice}, or raise --timeout"
            )));
        } else if !self.is_child() && self.office.notice_is_due(waited) {
            self.outputs.push(Output::Notice(format!(
                "waiting for {}: {}",
                show_duration(waited),
                self.joining_state()
            )));
        }
    }

    /// What keeps this node, or the ranks that it knows of, from being admitted.
    pub fn waiting_for(&self) -> Option<String> {
        if self.roster.is_none() { Some(self.joining_state()) } else { self.missing() }
    }

    fn joining_state(&self) -> String {
        match (
            self.told.0.and(self.told.1.clone()).or(self.missing()),
            &self.application.unanswered,
        ) {
            (Some(missing), _) => missing,
            (None, Some(reason)) if self.told.0.is_none() => {
                format!("the rendezvous does not answer ({reason})")
            }
            (None, _) => "the job has not admitted this node".into(),
        }
    }

    fn try_to_found(&mut self) {
        let Some((job, unix_s)) = self.office.founder else { return };
        let applicants: Vec<&JoinRequest> =
            std::iter::once(&self.me).chain(self.eligible_applicants()).collect();
        let outcome = match self.terms() {
            Some(terms) => seating::found(terms, &applicants, job, unix_s),
            None => Err(Unfounded::Missing("no host has joined".into())),
        };
        match outcome {
            Ok(roster) if roster.member(self.me.id).is_some() => self.announce(Arc::new(roster)),
            Ok(_) => {}
            Err(Unfounded::Missing(missing)) => self.office.missing = Some(missing),
            Err(Unfounded::Impossible(reason)) => self.give_up(Failure::Setup(reason)),
        }
    }

    fn give_up(&mut self, failure: Failure) {
        let tell_applicants = self.office.founder.is_some() && self.told.0.is_none();
        self.end(Report::fatal(failure), tell_applicants);
    }

    /// Leaves before the job's end, so that the others need not wait for a timeout.
    pub fn resign(&mut self) {
        if let Some(me) = self.member(self.me.id) {
            let report = lost(me, resigned());
            let for_all = !self.is_elastic();
            self.add_report(report.clone());
            self.upstream().into_iter().for_each(|upstream| self.greet(upstream));
            if !for_all && self.is_coordinator() && !self.is_over() {
                // It has nobody to report to, and any of these may be next.
                let others = self.liveness.watched().filter(|&node| !self.is_my_child(node));
                let others: Vec<NodeId> = others.collect();
                others.into_iter().for_each(|node| self.send(node, Message::Resign));
            }
            self.end(report, for_all);
        } else {
            self.give_up(Failure::Join(format!(
                "the node on {} left before the job had begun",
                self.me.host
            )));
        }
    }
}

/// Why `applicant` cannot join while a live node on `host` has its place.
pub(super) fn duplicate(applicant: &JoinRequest, host: &str, pid: u32) -> String {
    let place = match applicant.claim {
        Claim::Launcher { node_rank, .. } => format!("node rank {}", node_rank.unwrap_or_default()),
        Claim::Rank { rank } | Claim::Child { rank } => format!("rank {rank}"),
        Claim::Server { .. } => "the scheduler's place".into(),
    };
    format!("{place} is taken by process {pid} on {host}; give each its own number")
}
