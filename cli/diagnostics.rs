//! This module prints `tracing` events to standard error when the environment variable `WEIR_LOG`
//! is set.
//!
//! Only weir's own crates can be selected. Their events never contain a secret or a peer's text,
//! whereas libraries such as h2, hyper, sqlx and aws-sigv4 log both. Without the variable no
//! subscriber is installed, and an event costs one load of an atomic.

use std::io;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;

use crate::error::CliError;

const VARIABLE: &str = "WEIR_LOG";
/// The prefix that the names of all of weir's crates share. `Targets` matches an event's target by
/// prefix.
const OWN_TARGETS: &str = "weir";
/// The library crates, without `weir_`. They are listed so that a misspelt one is an error.
const LIBRARIES: &[&str] = &[
    "advisor",
    "agent",
    "audit",
    "backend",
    "credentials",
    "daemon",
    "delegate",
    "files",
    "gateway",
    "git_guard",
    "l7",
    "limits",
    "middleware",
    "native",
    "net",
    "policy",
    "proto",
    "secrets",
    "store",
    "supervisor",
    "sys",
    "temporal",
    "text",
    "vm",
];

/// The reason why the value of `WEIR_LOG` is invalid.
#[derive(Debug, PartialEq, thiserror::Error)]
enum FilterError {
    #[error("{0:?} is not a level; the levels are off, error, warn, info, debug and trace")]
    UnknownLevel(String),
    #[error("{0:?} is not one of weir's crates, such as weir_daemon; libraries may log secrets")]
    ForeignTarget(String),
}

/// Installs the subscriber if `WEIR_LOG` is set and not empty. An invalid value is an error.
pub(crate) fn init() -> Result<(), CliError> {
    let Some(value) = std::env::var_os(VARIABLE).filter(|value| !value.is_empty()) else {
        return Ok(());
    };
    let filter = parse_filter(&value.to_string_lossy())
        .map_err(CliError::cannot(format!("use {VARIABLE}")))?;
    let output = tracing_subscriber::fmt::layer().with_writer(io::stderr);
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(output).with(filter),
    )
    .map_err(CliError::cannot("turn on diagnostics"))
}

/// Parses directives that are separated by commas. Each is `LEVEL`, for all of weir, or
/// `TARGET=LEVEL`.
fn parse_filter(text: &str) -> Result<Targets, FilterError> {
    let mut filter = Targets::new();
    for directive in text.split(',') {
        let (target, level) = directive
            .split_once('=')
            .unwrap_or((OWN_TARGETS, directive));
        let target = target.trim();
        if !is_own_target(target) {
            return Err(FilterError::ForeignTarget(target.into()));
        }
        filter = filter.with_target(target, parse_level(level.trim())?);
    }
    Ok(filter)
}

fn is_own_target(target: &str) -> bool {
    let crate_name = target.split("::").next().unwrap_or(target);
    match crate_name.strip_prefix("weir_") {
        Some(library) => LIBRARIES.contains(&library),
        None => crate_name == OWN_TARGETS,
    }
}

fn parse_level(name: &str) -> Result<LevelFilter, FilterError> {
    match name.parse() {
        // `LevelFilter` would take an empty name to mean `error`.
        Ok(level) if !name.is_empty() => Ok(level),
        _ => Err(FilterError::UnknownLevel(name.into())),
    }
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn a_level_enables_only_weirs_own_crates() {
        let filter = parse_filter("trace").unwrap();
        for target in ["weir::commands", "weir_supervisor::pipeline"] {
            assert!(filter.would_enable(target, &Level::TRACE), "{target}");
        }
        for target in [
            "h2::codec",
            "hyper",
            "sqlx::query",
            "aws_sigv4::http_request",
        ] {
            assert!(!filter.would_enable(target, &Level::ERROR), "{target}");
        }
    }

    #[test]
    fn a_crates_own_level_overrides_the_general_one() {
        let filter = parse_filter("WARN, weir_daemon=debug").unwrap();
        assert!(filter.would_enable("weir_daemon::reload", &Level::DEBUG));
        assert!(filter.would_enable("weir_net", &Level::WARN));
        assert!(!filter.would_enable("weir_net", &Level::INFO));
    }

    #[test]
    fn every_library_in_the_workspace_can_be_selected() {
        let manifest = include_str!("../Cargo.toml");
        let libraries: Vec<String> = manifest
            .lines()
            .filter_map(|line| line.strip_prefix("weir-")?.split_once(" = { path"))
            .map(|(name, _)| name.replace('-', "_"))
            .collect();
        assert_eq!(libraries.len(), LIBRARIES.len());
        for library in libraries {
            assert!(
                parse_filter(&format!("weir_{library}::module=debug")).is_ok(),
                "{library}"
            );
        }
    }

    #[test]
    fn an_unknown_level_or_another_crate_is_rejected() {
        for (text, expected) in [
            ("verbose", FilterError::UnknownLevel("verbose".into())),
            ("weir_net=", FilterError::UnknownLevel(String::new())),
            ("debug,h2=trace", FilterError::ForeignTarget("h2".into())),
            (
                "weir_deamon=debug",
                FilterError::ForeignTarget("weir_deamon".into()),
            ),
            ("=trace", FilterError::ForeignTarget(String::new())),
        ] {
            assert_eq!(parse_filter(text).unwrap_err(), expected, "{text}");
        }
    }
}
