//! A serde adapter that stores a map from paths as a list of pairs, because JSON's keys must be
//! UTF-8 and a path need not be.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub(crate) fn serialize<V: Serialize, S: Serializer>(
    map: &BTreeMap<PathBuf, V>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(map.iter().map(|(path, value)| (path.as_os_str(), value)))
}

pub(crate) fn deserialize<'de, V: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<PathBuf, V>, D::Error> {
    let pairs = Vec::<(OsString, V)>::deserialize(deserializer)?;
    Ok(pairs
        .into_iter()
        .map(|(path, value)| (path.into(), value))
        .collect())
}
