//! This module decides which of the permitted tools are advertised to a sub-agent, and lets it
//! discover the others.
//!
//! Its purpose is to save tokens, and it is not a security boundary. Which tools are permitted is
//! decided earlier, when the [`ToolCatalog`] is built.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Mutex;

use serde_json::{Value, json};
use weir_limits::delegate::{DISCOVERY_CHARS, DISCOVERY_HITS};
use weir_limits::{Limits, lock};

use crate::skills::{Skill, Skills};
use crate::text::{ellipsize, excerpt};
use crate::tool::{Parameter, ToolSpec};
use crate::tool_servers::{PermittedTool, ToolCatalog};

/// The way in which a sub-agent can get tools beyond those that are advertised.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Discovery {
    /// It can search all permitted tools, and call any of them.
    Search,
    /// It can load a skill, which unlocks the tools that the skill declares.
    Skills,
    /// There is nothing to find, so no discovery tools are offered.
    None,
}

/// The tool servers' tools, as one delegation sees them. Tools are identified by their index in the
/// catalog.
pub(super) struct ToolSet<'a> {
    catalog: ToolCatalog,
    skills: &'a Skills,
    limits: &'a Limits,
    pub(super) discovery: Discovery,
    /// The tools that are described in every request to the model.
    advertised: BTreeSet<usize>,
    /// The tools that are declared by the skills that this delegation has loaded.
    unlocked: Mutex<BTreeSet<usize>>,
}

/// The reason why a tool cannot be called. The model reads the message.
#[derive(Debug, thiserror::Error)]
pub(super) enum ToolLookupError {
    #[error("there is no tool `{0}`")]
    Unknown(String),
    #[error(
        "`{0}` is not permitted to a sub-agent: \
         it is not read-only, or the operator left it out"
    )]
    Denied(String),
    #[error("`{0}` was not given to this task, and no loaded skill declares it")]
    Locked(String),
}

/// A tool or a skill, as it appears in search results.
struct SearchEntry<'a> {
    name: &'a str,
    description: &'a str,
    /// The schema of a tool's arguments. A skill has none.
    schema: Option<&'a Value>,
}

impl<'a> From<&'a PermittedTool> for SearchEntry<'a> {
    fn from(tool: &'a PermittedTool) -> Self {
        Self {
            name: &tool.spec.name,
            description: &tool.spec.description,
            schema: Some(&tool.spec.schema),
        }
    }
}

impl<'a> From<&'a Skill> for SearchEntry<'a> {
    fn from(skill: &'a Skill) -> Self {
        Self {
            name: &skill.name,
            description: &skill.description,
            schema: None,
        }
    }
}

impl<'a> ToolSet<'a> {
    /// Advertises every permitted tool that matches one of the `wanted` names or globs.
    ///
    /// With `progressive_disclosure`, other tools are found only by loading a skill. Without it,
    /// the model can search them all.
    pub(super) fn new(
        catalog: ToolCatalog,
        wanted: &[&str],
        progressive_disclosure: bool,
        skills: &'a Skills,
        limits: &'a Limits,
    ) -> Self {
        let advertised: BTreeSet<_> = wanted
            .iter()
            .flat_map(|pattern| catalog.matching(pattern))
            .collect();
        let discovery = if progressive_disclosure && !skills.all().is_empty() {
            Discovery::Skills
        } else if !progressive_disclosure && advertised.len() < catalog.tools.len() {
            Discovery::Search
        } else {
            Discovery::None
        };
        Self {
            catalog,
            skills,
            limits,
            discovery,
            advertised,
            unlocked: Mutex::default(),
        }
    }

    /// Returns the descriptions of the advertised tools, followed by those of the discovery tools.
    pub(super) fn specs(&self) -> Vec<ToolSpec> {
        let mut specs: Vec<_> = self
            .advertised
            .iter()
            .map(|&index| self.catalog.tools[index].spec.clone())
            .collect();
        let query = [Parameter::string("query", "A few words")];
        match self.discovery {
            Discovery::None => return specs,
            Discovery::Search => specs.push(ToolSpec::new(
                "find_tools",
                "Search for more tools.",
                &query,
            )),
            Discovery::Skills => {
                let name = [Parameter::string("name", "The skill's name")];
                specs.extend([
                    ToolSpec::new(
                        "find_skills",
                        "Search for a skill: instructions, and the tools for them.",
                        &query,
                    ),
                    ToolSpec::new("load_skill", "Read a skill, and unlock its tools.", &name),
                ]);
            }
        }
        let parameters = [
            Parameter::string("name", "The tool's name"),
            Parameter::optional_object("arguments", "As its schema says"),
        ];
        specs.push(ToolSpec::new(
            "call_tool",
            "Call a tool that you have found.",
            &parameters,
        ));
        specs
    }

    /// Returns the tool called `name`, if this delegation may call it.
    pub(super) fn callable_tool(&self, name: &str) -> Result<&PermittedTool, ToolLookupError> {
        let Some(index) = self
            .catalog
            .tools
            .iter()
            .position(|tool| tool.is_named(name))
        else {
            return Err(self.not_in_catalog(name));
        };
        let is_callable = self.discovery == Discovery::Search
            || self.advertised.contains(&index)
            || lock(&self.unlocked).contains(&index);
        if !is_callable {
            return Err(ToolLookupError::Locked(name.into()));
        }
        Ok(&self.catalog.tools[index])
    }

    /// Returns a sentence that says why no permitted tool matches `pattern`, or `None` if one does.
    pub(super) fn explain_no_match(&self, pattern: &str) -> Option<String> {
        if self.catalog.matching(pattern).is_empty() {
            Some(self.not_in_catalog(pattern).to_string())
        } else {
            None
        }
    }

    fn not_in_catalog(&self, name: &str) -> ToolLookupError {
        let shown = excerpt(name, self.limits);
        if self.catalog.denied.iter().any(|denied| denied == name) {
            ToolLookupError::Denied(shown)
        } else {
            ToolLookupError::Unknown(shown)
        }
    }

    /// Searches the permitted tools, and returns the results as JSON.
    pub(super) fn find_tools(&self, query: &str) -> String {
        self.search(query, self.catalog.tools.iter().map(SearchEntry::from))
    }

    /// Searches the skills, and returns the results as JSON.
    pub(super) fn find_skills(&self, query: &str) -> String {
        self.search(query, self.skills.all().iter().map(SearchEntry::from))
    }

    /// Ranks entries by how many of the query's words are in their name or description. An empty
    /// query matches everything.
    fn search<'e>(&self, query: &str, entries: impl Iterator<Item = SearchEntry<'e>>) -> String {
        let query = query.to_lowercase();
        let words: BTreeSet<_> = query
            .split(|c: char| !c.is_alphanumeric())
            .filter(|word| !word.is_empty())
            .collect();

        let mut hits = Vec::new();
        for entry in entries {
            let text = format!("{} {}", entry.name, entry.description).to_lowercase();
            let score = words.iter().filter(|word| text.contains(**word)).count();
            if score > 0 || words.is_empty() {
                hits.push((score, entry));
            }
        }
        hits.sort_by_key(|(score, _)| Reverse(*score));

        let best = hits.iter().take(self.limits.size(DISCOVERY_HITS));
        let shown: Vec<_> = best.map(|(_, entry)| self.entry_to_json(entry)).collect();
        json!({"matches": hits.len(), "shown": shown}).to_string()
    }

    fn entry_to_json(&self, entry: &SearchEntry<'_>) -> Value {
        let description = ellipsize(entry.description, self.limits.size(DISCOVERY_CHARS));
        let mut json = json!({"name": entry.name, "description": description});
        if let Some(schema) = entry.schema {
            json["schema"] = schema.clone();
        }
        json
    }

    /// Unlocks the tools that `skill` declares. Returns a text that lists them and names any that
    /// are unavailable, so that the model need not find out by trial and error.
    pub(super) fn unlock(&self, skill: &Skill) -> String {
        if skill.tools.is_empty() {
            return "This skill declares no tools: follow it with those that you have.".into();
        }
        let indexes: BTreeSet<_> = skill
            .tools
            .iter()
            .flat_map(|pattern| self.catalog.matching(pattern))
            .collect();
        let entries = indexes
            .iter()
            .map(|&index| SearchEntry::from(&self.catalog.tools[index]));
        let tools: Value = entries.map(|entry| self.entry_to_json(&entry)).collect();
        lock(&self.unlocked).extend(indexes);

        let mut lines = vec![format!("Its tools, for call_tool: {tools}")];
        lines.extend(
            skill
                .tools
                .iter()
                .filter_map(|pattern| self.explain_no_match(pattern)),
        );
        lines.join("\n")
    }
}
