//! The report as a page that needs no other file.

use std::collections::BTreeSet;

use maud::{DOCTYPE, Html, html};
use txshop_protocol::Mode;

use super::{
    Report, Setting, chart,
    findings::{Advice, capitalised},
};
use crate::{output::figure, spread::Spread};

fn about(mode: Mode) -> &'static str {
    match mode {
        Mode::Tcc => "Sets aside what is needed, then confirms or cancels. Three operations in each service.",
        Mode::Saga => "Commits each step at once, and compensates on failure. Two operations in each service.",
        Mode::Xa => "Two-phase commit in the databases. One operation in each service; rows stay locked until the end.",
        Mode::Outbox => "A Saga passed along by messages, each written in its sender's own transaction.",
        Mode::Mq => "The same chain, through a broker with half messages and check-back.",
        Mode::None => "The control: plain calls, one blind retry, and no undo.",
    }
}

pub fn html(report: &Report) -> anyhow::Result<String> {
    let modes = report.modes();
    let mut sections = Vec::new();
    for (&scenario, findings) in &report.findings {
        let (charts, (title, what)) = (chart::of(&report.results, scenario)?, scenario.words());
        sections.push(html! {
            h2 { (title) }
            p.lead { (what) }
            ul { @for finding in findings { li { (finding) } } }
            @if !charts.is_empty() {
                p.legend {
                    @for &mode in modes.iter().filter(|mode| **mode != Mode::None) { (badge(mode)) }
                    small { "Modes that coincide are shifted a little. A bar spans its rounds." }
                }
                .charts { @for (caption, svg) in &charts { figure { figcaption { (caption) } (Html::from_already_escaped(svg.clone())) } } }
            }
            @for setting in report.results.of(scenario) { (setting_table(setting)) }
        });
    }
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (report.title()) }
                style { (Html::from_already_escaped_const(include_str!("report.css"))) }
            }
            body {
                h1 { (report.title()) }
                @for failure in report.results.failures() { p.failed { (failure) } }
                @if report.results.flow.is_none() {
                    p.lead { "An order takes stock, is recorded, and is paid for, in three services with a database each. \
                              These are the ways of keeping the three consistent:" }
                }
                dl { @for &mode in &modes { dt { (badge(mode)) } dd { (about(mode)) } } }
                h2 { "Choose by what you need" }
                p.lead {
                    b { (report.results.conditions) ". " }
                    "A tick means that a mode did measurably best, or that several did exactly as well. The sign ≈ marks \
                     those at the top that are too close to call. Small figures are the range over the rounds. "
                    @if !report.recommendation.is_empty() { a href="#recommendation" { "The recommendation" } " is at the end." }
                }
                .scroll { table.advice {
                    tr { th { "If you need" } @for &mode in &modes { th { (badge(mode)) } } }
                    @for advice in &report.advice { (advice_row(advice, &modes)) }
                } }
                @for section in sections { (section) }
                h2 { "Method" }
                ul { @for line in report.method() { li { (line) } } }
                p { "To run it again: " code { (report.command) } }
                dl { @for metric in report.metrics() { dt { (metric.label()) } dd { (metric.meaning()) } } }
                @if !report.recommendation.is_empty() {
                    h2 #recommendation { "Recommendation" }
                    p.lead { (report.results.conditions) "." }
                }
                @for case in &report.recommendation {
                    h3 { (case.when) ", take " (badge(case.take)) }
                    ul { @for reason in &case.because { li { (reason) } } }
                }
            }
        }
    };
    Ok(page.into_string())
}

fn badge(mode: Mode) -> Html {
    let plotters::style::RGBColor(red, green, blue) = chart::colour(mode);
    html! { span.mode { i style=(format!("background: rgb({red} {green} {blue})")) { (chart::initial(mode)) } (mode) } }
}

fn runs(runs: Option<&Spread>) -> Html {
    html! {
        @match runs {
            Some(runs) => { (figure(runs.median())) @if let Some(range) = runs.range() { small { (range) } } }
            None => "–",
        }
    }
}

fn advice_row(advice: &Advice, modes: &BTreeSet<Mode>) -> Html {
    html! {
        tr {
            td { (advice.need) small { (advice.measure) @if advice.is_too_close { "; " b { "too close to call" } } } }
            @for mode in modes {
                @let is_best = advice.best.contains(mode);
                td.best[is_best && !advice.is_too_close].close[is_best && advice.is_too_close] {
                    @if is_best { @if advice.is_too_close { "≈ " } @else { "✓ " } }
                    (runs(advice.runs.get(mode)))
                }
            }
        }
    }
}

fn setting_table(setting: &Setting) -> Html {
    let metrics = setting.metrics();
    html! {
        .scroll { table {
            caption { (capitalised(&setting.name)) }
            tr { th { "mode" } @for metric in &metrics { th title=(metric.meaning()) { (metric.label()) } } }
            @for &mode in setting.modes.keys() {
                tr { td { (badge(mode)) } @for &metric in &metrics { td { (runs(setting.get(mode, metric))) } } }
            }
        } }
    }
}
