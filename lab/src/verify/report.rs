//! The result: for the terminal, as JSON and as JUnit XML.

use std::time::Duration;

use console::style;
use maud::{Html, html};
use serde::Serialize;

use crate::{output::figure, say};

#[derive(Serialize)]
#[serde(tag = "result", rename_all = "lowercase")]
pub enum Verdict {
    Passed,
    #[serde(rename = "skipped")]
    NotChecked {
        because: String,
    },
    Failed {
        calls: Vec<String>,
        happened: String,
        why: &'static str,
        reproduce: Vec<String>,
    },
}

#[derive(Serialize)]
struct Checked {
    subject: String,
    name: String,
    #[serde(flatten)]
    verdict: Verdict,
}

#[derive(Serialize)]
pub struct Report {
    pub ok: bool,
    pub seed: u64,
    pub calls: u64,
    seconds: f64,
    /// What kept it from running to its end.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    checks: Vec<Checked>,
}

impl Verdict {
    /// Of a failure.
    fn explanation(&self) -> String {
        let Self::Failed { calls, happened, why, reproduce } = self else { return String::new() };
        let (calls, script) = (calls.join(", then "), reproduce.join("\n    "));
        format!(
            "  The calls: {calls}\n  What happened: {happened}\n  Why it matters: {why}\n  To reproduce:\n    {script}"
        )
    }
}

impl Report {
    pub fn new(seed: u64) -> Self {
        Self { ok: false, seed, calls: 0, seconds: 0.0, error: Some("it was interrupted".into()), checks: Vec::new() }
    }

    pub fn finish(&mut self, took: Duration, error: Option<&anyhow::Error>) {
        (self.seconds, self.error) = (took.as_secs_f64(), error.map(|error| format!("{error:#}")));
        self.ok = self.error.is_none() && self.counts()[1] == 0;
    }

    pub fn add(&mut self, subject: &str, verdicts: Vec<(String, Verdict)>) {
        self.checks.extend(verdicts.into_iter().map(|(name, verdict)| Checked {
            subject: subject.into(),
            name,
            verdict,
        }));
    }

    /// Passed, failed and not checked.
    fn counts(&self) -> [usize; 3] {
        let count = |is_it: fn(&Verdict) -> bool| self.checks.iter().filter(|checked| is_it(&checked.verdict)).count();
        let (passed, failed) =
            (count(|it| matches!(it, Verdict::Passed)), count(|it| matches!(it, Verdict::Failed { .. })));
        [passed, failed, self.checks.len() - passed - failed]
    }

    pub fn print(&self) {
        for checks in self.checks.chunk_by(|one, next| one.subject == next.subject) {
            say!("{}", style(&checks[0].subject).bold());
            // Failures come last, where the eye ends up.
            let (failed, others): (Vec<_>, Vec<_>) =
                checks.iter().partition(|it| matches!(it.verdict, Verdict::Failed { .. }));
            for Checked { name, verdict, .. } in others.into_iter().chain(failed) {
                match verdict {
                    Verdict::Passed => say!("{}  {name}", style("passed     ").green()),
                    Verdict::NotChecked { because } => say!("{}  {name}: {because}", style("not checked").yellow()),
                    Verdict::Failed { .. } => {
                        say!("{}  {name}\n{}", style("FAILED     ").red().bold(), verdict.explanation())
                    }
                }
            }
            say!();
        }
        if self.error.is_none() {
            self.print_summary();
        }
    }

    fn print_summary(&self) {
        let ([passed, failed, not_checked], calls) = (self.counts(), figure(self.calls as f64));
        say!(
            "{passed} passed, {failed} failed, {not_checked} not checked: {calls} calls in {:.1} s with --seed {}",
            self.seconds,
            self.seed
        );
    }

    pub fn junit(&self) -> String {
        // XML has no way to write the other control characters.
        let text = |text: &str| {
            text.replace(|c: char| (c.is_control() && c != '\n') || matches!(c, '\u{fffe}' | '\u{ffff}'), " ")
        };
        let ([_, failed, not_checked], errors) = (self.counts(), usize::from(self.error.is_some()));
        let xml = html! {
            (Html::from_already_escaped_const(r#"<?xml version="1.0" encoding="UTF-8"?>"#))
            testsuites {
                testsuite name="txshop verify" tests=(self.checks.len() + errors) failures=(failed) errors=(errors)
                    skipped=(not_checked) time=(format!("{:.3}", self.seconds)) {
                    properties { property name="seed" value=(self.seed) {} }
                    @for Checked { subject, name, verdict } in &self.checks {
                        testcase classname=(subject) name=(name) {
                            @match verdict {
                                Verdict::Passed => {}
                                Verdict::NotChecked { because } => { skipped message=(because) {} }
                                Verdict::Failed { happened, .. } => { failure message=(text(happened)) { (text(&verdict.explanation())) } }
                            }
                        }
                    }
                    @if let Some(error) = &self.error {
                        testcase classname="txshop verify" name="runs" { error message=(text(error)) {} }
                    }
                }
            }
        };
        xml.into_string() + "\n"
    }
}
