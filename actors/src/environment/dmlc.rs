//! A job as BytePS's `DMLC_*` variables describe it.

use super::Address;
use super::variables::{BadEnvironment, Result, Variables};

/// What this machine is to the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DmlcRole {
    /// It runs ranks.
    Worker {
        /// Its place among the workers.
        id: usize,
    },
    /// It sums.
    Server,
    /// It is the meeting point.
    Scheduler,
}

/// The `DMLC_*` variables, checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dmlc {
    /// `DMLC_ROLE`.
    pub role: DmlcRole,
    /// `DMLC_NUM_WORKER`, at least 1.
    pub workers: usize,
    /// `DMLC_NUM_SERVER`; 0 where there is no scheduler.
    pub servers: usize,
    /// Where the scheduler listens. A sole worker has none, unless `BYTEPS_FORCE_DISTRIBUTED` is on.
    pub scheduler: Option<Address>,
}

impl Dmlc {
    /// Reads the variables, if `DMLC_ROLE` is set.
    pub fn detect(variables: &Variables) -> Result<Option<Self>> {
        let Some(role) = variables.get("DMLC_ROLE") else { return Ok(None) };
        let name = role.to_ascii_lowercase();
        if !["worker", "server", "scheduler"].contains(&&name[..]) {
            let advice = "it must be worker, server or scheduler";
            return Err(BadEnvironment(format!("DMLC_ROLE is {role:?}; {advice}")));
        }
        let is_sole = variables.number("DMLC_NUM_WORKER")? == Some(1usize)
            && !variables.is_on("BYTEPS_FORCE_DISTRIBUTED");
        let mut needed = vec!["DMLC_NUM_WORKER"];
        if name != "worker" || !is_sole {
            needed.extend(["DMLC_NUM_SERVER", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT"]);
        }
        if name == "worker" {
            needed.push("DMLC_WORKER_ID");
        }
        variables.require(&needed, &format!("DMLC_ROLE is {name}"))?;

        let workers = variables.required_number("DMLC_NUM_WORKER")?;
        if workers == 0 {
            return Err(BadEnvironment("DMLC_NUM_WORKER is 0; a job needs a worker".into()));
        }
        let role = match &name[..] {
            "server" => DmlcRole::Server,
            "scheduler" => DmlcRole::Scheduler,
            _ => {
                DmlcRole::Worker { id: variables.index_of("DMLC_WORKER_ID", "DMLC_NUM_WORKER")?.0 }
            }
        };
        if is_sole {
            return Ok(Some(Self { role, workers, servers: 0, scheduler: None }));
        }
        let port = variables.port("DMLC_PS_ROOT_PORT")?.unwrap_or_default();
        let address = |host: &str| Address::parse(&Address::new(host, port).to_string());
        let scheduler = variables.read("DMLC_PS_ROOT_URI", address)?;
        let servers = variables.required_number("DMLC_NUM_SERVER")?;
        Ok(Some(Self { role, workers, servers, scheduler }))
    }
}

#[cfg(test)]
mod tests {
    use super::super::variables::from_line;
    use super::*;

    fn detect(line: &str) -> Result<Option<Dmlc>> {
        Dmlc::detect(&from_line(line))
    }

    #[test]
    fn every_missing_variable_is_named_at_once() {
        let message = detect("DMLC_ROLE=Worker DMLC_NUM_SERVER=1").unwrap_err().to_string();
        let names =
            "DMLC_NUM_WORKER, DMLC_PS_ROOT_URI, DMLC_PS_ROOT_PORT, DMLC_WORKER_ID are missing";
        assert!(message.contains(names), "{message}");
    }

    #[test]
    fn a_sole_worker_needs_no_scheduler_unless_forced() {
        let sole = "DMLC_ROLE=worker DMLC_NUM_WORKER=1 DMLC_WORKER_ID=0";
        assert_eq!(detect(sole).unwrap().unwrap().scheduler, None);
        let forced = format!("{sole} BYTEPS_FORCE_DISTRIBUTED=1");
        assert!(detect(&forced).is_err());
        let root = "DMLC_NUM_SERVER=2 DMLC_PS_ROOT_URI=fd00::1 DMLC_PS_ROOT_PORT=9";
        let job = detect(&format!("{forced} {root}")).unwrap().unwrap();
        assert_eq!((job.servers, job.scheduler.unwrap().to_string()), (2, "[fd00::1]:9".into()));
    }
}
