//! Resolves each limit's value from three layers: the defaults, the operator file and the policy.

use crate::table::bodies::BODIES;
use crate::table::credentials::{INFERENCE_REQUEST_BYTES, SIGNED_BYTES};
use crate::table::{Limit, LimitKind, ROWS, SetBy};
use crate::unit::Quantity;

/// A place where a limit's value can be set. No layer can exceed what the one above it allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layer {
    /// The table's default.
    #[default]
    Platform,
    /// The operator file.
    Operator,
    /// The policy's `limits`.
    Policy,
}

/// A value for every limit. Start from the default, then apply the operator's layer, then the
/// policy's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings(Box<[Setting]>);

/// One limit's value, and the layer that set it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Setting {
    value: u64,
    layer: Layer,
}

/// The reason why a value for a limit was rejected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what the variant is")]
pub enum SettingError {
    #[error("no limit has this id; {}", hint(*.nearest))]
    Unknown { nearest: Option<&'static str> },
    #[error("{} takes {}", .0.id(), .0.row().kind.unit().example())]
    Unreadable(Limit),
    #[error("{} is fixed at {}", .0.id(), .0.quantity(.0.row().default))]
    Fixed(Limit),
    #[error("{} can be set only in the operator file", .0.id())]
    OperatorOnly(Limit),
    #[error("{} = {requested} is below the floor of {floor}", .limit.id())]
    BelowFloor {
        limit: Limit,
        requested: Quantity,
        floor: Quantity,
    },
    #[error("{} = {requested} is above the platform's ceiling of {ceiling}", .limit.id())]
    AboveCeiling {
        limit: Limit,
        requested: Quantity,
        ceiling: Quantity,
    },
    #[error("{} = {requested} is above the {allowed} in force; a policy can only lower a limit", .limit.id())]
    AboveOperator {
        limit: Limit,
        requested: Quantity,
        allowed: Quantity,
    },
}

fn hint(nearest: Option<&str>) -> String {
    nearest.map_or_else(
        || "`weir limits` lists them".to_owned(),
        |id| format!("did you mean `{id}`?"),
    )
}

impl Default for Settings {
    fn default() -> Self {
        let mut values = Vec::with_capacity(ROWS);
        values.extend(Limit::all().map(|limit| Setting {
            value: limit.row().default,
            layer: Layer::Platform,
        }));
        Self(values.into())
    }
}

impl Settings {
    /// Returns the limit's effective value. A share is at most half of `memory.bodies`, and so is a
    /// body that has to fit in a share.
    pub fn get(&self, limit: Limit) -> u64 {
        if self.follows_bodies_pool(limit) {
            self.get(BODIES) / 2
        } else {
            self.0[limit.index].value
        }
    }

    /// Returns whether the limit is capped by half of `memory.bodies` rather than by its own value.
    pub fn follows_bodies_pool(&self, limit: Limit) -> bool {
        let must_fit_in_pool = limit.row().kind == LimitKind::Share
            || [SIGNED_BYTES, INFERENCE_REQUEST_BYTES].contains(&limit);
        must_fit_in_pool && self.get(BODIES) / 2 <= self.0[limit.index].value
    }

    /// Returns the layer that set the limit's value.
    pub fn layer(&self, limit: Limit) -> Layer {
        self.0[limit.index].layer
    }

    /// Sets the limit named `id` from its value as written in a file, such as `1MiB`.
    pub fn set(&mut self, layer: Layer, id: &str, text: &str) -> Result<(), SettingError> {
        let limit = Limit::find(id).ok_or_else(|| SettingError::Unknown {
            nearest: nearest_limit_id(id),
        })?;
        let value = limit
            .row()
            .kind
            .unit()
            .parse(text)
            .ok_or(SettingError::Unreadable(limit))?;
        self.set_value(layer, limit, value)
    }

    /// Sets the limit to `value`, if `layer` is allowed to.
    pub fn set_value(
        &mut self,
        layer: Layer,
        limit: Limit,
        value: u64,
    ) -> Result<(), SettingError> {
        let row = limit.row();
        let requested = limit.quantity(value);
        match (row.set_by, layer) {
            (SetBy::Platform, _) => return Err(SettingError::Fixed(limit)),
            (SetBy::Operator, Layer::Policy) => return Err(SettingError::OperatorOnly(limit)),
            _ => {}
        }
        if value < row.floor {
            return Err(SettingError::BelowFloor {
                limit,
                requested,
                floor: limit.quantity(row.floor),
            });
        }
        if value > row.ceiling {
            return Err(SettingError::AboveCeiling {
                limit,
                requested,
                ceiling: limit.quantity(row.ceiling),
            });
        }
        if layer == Layer::Policy && value > self.get(limit) {
            return Err(SettingError::AboveOperator {
                limit,
                requested,
                allowed: limit.quantity(self.get(limit)),
            });
        }
        self.0[limit.index] = Setting { value, layer };
        Ok(())
    }
}

impl Layer {
    /// Returns the layer's name as `weir limits` prints it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Platform => "platform",
            Self::Operator => "operator",
            Self::Policy => "policy",
        }
    }
}

/// Returns the limit id that a misspelt `id` probably means, if any is close.
pub fn nearest_limit_id(id: &str) -> Option<&'static str> {
    const MAX_EDITS: usize = 4;
    let close_in_length = Limit::all()
        .map(Limit::id)
        .filter(|known| known.len().abs_diff(id.len()) <= MAX_EDITS);
    let (edits, nearest) = close_in_length
        .map(|known| (strsim::osa_distance(known, id), known))
        .min()?;
    if edits <= MAX_EDITS {
        Some(nearest)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::egress::CONNECTIONS;

    fn error_message(settings: &mut Settings, layer: Layer, id: &str, text: &str) -> String {
        let before = settings.clone();
        let error = settings.set(layer, id, text).unwrap_err();
        assert_eq!(*settings, before);
        error.to_string()
    }

    #[test]
    fn no_layer_exceeds_the_one_above() {
        let mut settings = Settings::default();
        assert_eq!(
            error_message(
                &mut settings,
                Layer::Operator,
                "egress.connections",
                "65537"
            ),
            "egress.connections = 65537 is above the platform's ceiling of 65536"
        );
        settings
            .set(Layer::Operator, "egress.connections", "4096")
            .unwrap();
        assert_eq!(
            error_message(&mut settings, Layer::Policy, "egress.connections", "4097"),
            "egress.connections = 4097 is above the 4096 in force; a policy can only lower a limit"
        );
        settings
            .set(Layer::Policy, "egress.connections", "4096")
            .unwrap();
        assert_eq!(
            (settings.get(CONNECTIONS), settings.layer(CONNECTIONS)),
            (4096, Layer::Policy)
        );
    }

    #[test]
    fn the_largest_body_fits_the_smallest_pool() {
        let mut settings = Settings::default();
        settings
            .set_value(Layer::Operator, BODIES, BODIES.row().floor)
            .unwrap();
        let rows = [
            crate::credentials::HELD,
            SIGNED_BYTES,
            INFERENCE_REQUEST_BYTES,
            crate::websocket::TEXT_BYTES,
        ];
        assert_eq!(rows.map(|row| settings.get(row)), [4 << 20; 4]);
    }

    #[test]
    fn errors_name_the_cause() {
        for (id, text, expected) in [
            (
                "egress.conections",
                "1",
                "no limit has this id; did you mean `egress.connections`?",
            ),
            ("x", "1", "no limit has this id; `weir limits` lists them"),
            (
                "egress.connections",
                "1",
                "egress.connections = 1 is below the floor of 2",
            ),
            (
                "audit.queue_bytes",
                "1MiB",
                "audit.queue_bytes can be set only in the operator file",
            ),
            (
                "dns.query_bytes",
                "512",
                "dns.query_bytes is fixed at 1232B",
            ),
            (
                "http.head_idle",
                "5",
                "http.head_idle takes a whole number of ms, s, m, h or d, such as 30s",
            ),
        ] {
            assert_eq!(
                error_message(&mut Settings::default(), Layer::Policy, id, text),
                expected
            );
        }
    }
}
