//! Self-contained HTML pages: no script, font or image comes from elsewhere.

use anyhow::Context;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
use serde::Serialize;

/// Renders `template`, which extends `page.html` and fills its blocks `title` and `body`.
/// Every value is escaped, and a name that `data` lacks is an error.
pub fn page(template: &str, data: &impl Serialize) -> anyhow::Result<String> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    environment.add_template("page.html", include_str!("page.html"))?;
    environment.add_template("chart.html", include_str!("chart.html"))?;
    environment.add_global("noderun_version", env!("CARGO_PKG_VERSION"));
    environment.add_filter("fixed", |value: f64, decimals: usize| format!("{value:.decimals$}"));
    // The name's ending is what turns escaping on.
    environment
        .render_named_str("report.html", template, Serde(data))
        .context("cannot draw the page")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::chart::Axis;
    use super::*;

    #[test]
    fn users_text_stays_text_in_the_title_and_in_charts() {
        let template = r#"{% extends "page.html" %}{% block title %}{{ name }}{% endblock %}
            {% block body %}{% from "chart.html" import axes %}
            <svg>{{ axes(x, x, name, name) }}</svg>{{ 2 | fixed(2) }}{% endblock %}"#;
        let x = Axis::linear([0.0, 1.0], 0.0, 100.0);
        let html = page(template, &json!({ "name": "<script>", "x": x })).unwrap();
        assert!(!html.contains("<script>"));
        assert_eq!(html.matches("&lt;script&gt;").count(), 4);
        assert!(html.contains("2.00"));
    }
}
