//! A transaction as a client sees it.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::value::RawValue;
use txshop_protocol::{COORDINATOR, Decision, Event, Mode, Name, Phase, Reason, Status, Stuck, json};
use utoipa::ToSchema;
use uuid::Uuid;

use crate::{
    application::{Application, Outputs},
    log::{Mark, Resolution, Start, Stored},
    progress::Progress,
};

#[derive(Clone, Serialize, ToSchema)]
#[schema(as = Transaction)]
pub struct View {
    pub id: Uuid,
    #[schema(value_type = Name)]
    pub flow: Option<Name>,
    pub mode: Mode,
    pub status: Status,
    pub phase: Phase,
    #[serde(skip)]
    pub scope: Name,
    #[schema(value_type = Object)]
    pub input: Arc<RawValue>,
    /// By participant.
    #[schema(value_type = Object)]
    pub outputs: Outputs,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(serialize_with = "json::time")]
    pub accepted_at: DateTime<Utc>,
    #[serde(serialize_with = "json::time")]
    pub decided_at: Option<DateTime<Utc>>,
    #[serde(serialize_with = "json::time")]
    pub settled_at: Option<DateTime<Utc>>,
    #[serde(flatten)]
    pub stuck: Stuck,
    /// The participants whose latest answer did not end their step.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waiting_for: Vec<Name>,
    /// What people have done by hand.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resolutions: Vec<Resolution>,
    /// Only when one transaction is read. Empty once it has been purged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Vec<Event>>,
}

impl View {
    pub(crate) fn pending(start: &Start, progress: &Progress) -> Self {
        let is_held = progress.decision.is_none() && progress.marks.has(&COORDINATOR, Mark::Held);
        Self {
            id: start.id,
            flow: start.flow.clone(),
            mode: start.mode,
            status: Status::Pending,
            phase: if is_held { Phase::Held } else { Phase::of_pending(start.mode, progress.decision.as_ref()) },
            scope: start.scope.clone(),
            input: Arc::clone(&start.input),
            outputs: progress.outputs_so_far(),
            reason: progress.decision.as_ref().and_then(Decision::reason).cloned(),
            accepted_at: start.accepted_at,
            decided_at: progress.decided_at.filter(|_| progress.decision.is_some()),
            settled_at: None,
            stuck: progress.stuck.clone(),
            waiting_for: progress.waits.values().map(|wait| wait.participant.clone()).collect(),
            resolutions: progress.marks.resolutions(),
            timeline: None,
        }
    }

    pub(crate) fn of(stored: &Stored) -> Self {
        let pending = Self::pending(&stored.start, &Progress::of(stored));
        stored.settled_at.map_or(pending.clone(), |at| pending.settled(at))
    }

    pub(crate) fn settled(self, at: DateTime<Utc>) -> Self {
        let status = if self.reason.is_some() { Status::Aborted } else { Status::Committed };
        Self {
            status,
            phase: Phase::Settled,
            settled_at: Some(at),
            stuck: Stuck::default(),
            waiting_for: Vec::new(),
            ..self
        }
    }

    /// Whether it goes on without its client.
    pub(crate) fn is_under_way(&self) -> bool {
        self.status == Status::Pending && self.phase != Phase::Held
    }

    /// With a flow and an input even if it is one of the application's own.
    pub(crate) fn public(self, application: &dyn Application) -> Self {
        if self.flow.is_some() {
            return self;
        }
        Self {
            flow: Some(Name::fixed(application.noun())),
            input: application.input(&self.scope, &self.input).into(),
            ..self
        }
    }
}
