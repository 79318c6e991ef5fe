//! Which of the permitted tools a sub-agent is told of, and how it finds others. This saves context and is no
//! boundary: what is permitted was settled when the catalogue was made.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard};

use serde_json::{Value, json};
use weir_limits::Limits;
use weir_limits::delegate::{DISCOVERY_CHARS, DISCOVERY_HITS};
use weir_limits::lock;

use crate::model::ToolSpec;
use crate::skills::{Skill, Skills};
use crate::text::{ellipsize, excerpt};
use crate::tool_servers::{PermittedTool, ToolCatalog};

/// How a sub-agent gets past the tools that it was given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Discovery {
    /// It searches them all.
    Search,
    /// It loads a skill, and gets what that declares.
    Skills,
    /// There is nothing to find, so the tools for finding would only cost tokens.
    None,
}

pub(crate) struct ToolSet<'a> {
    catalog: ToolCatalog,
    skills: &'a Skills,
    limits: &'a Limits,
    pub(crate) discovery: Discovery,
    advertised: BTreeSet<usize>,
    /// By skills that this delegation has loaded.
    unlocked: Mutex<BTreeSet<usize>>,
}

impl<'a> ToolSet<'a> {
    /// `wanted` is the core, the disclosed and the named tools together: naming one never takes another away.
    pub(crate) fn new(
        catalog: ToolCatalog,
        wanted: &[&str],
        progressive: bool,
        skills: &'a Skills,
        limits: &'a Limits,
    ) -> Self {
        let advertised: BTreeSet<_> = wanted.iter().flat_map(|pattern| catalog.matching(pattern)).collect();
        let discovery = match progressive {
            true if !skills.0.is_empty() => Discovery::Skills,
            false if advertised.len() < catalog.tools.len() => Discovery::Search,
            _ => Discovery::None,
        };
        Self { catalog, skills, limits, discovery, advertised, unlocked: Mutex::default() }
    }

    pub(crate) fn specs(&self) -> Vec<ToolSpec> {
        let query = [("query", "A few words")];
        let call = ToolSpec::new(
            "call_tool",
            "Call a tool that you have found.",
            &[("name", "The tool's name"), ("?arguments{}", "As its schema says")],
        );
        let finding = match self.discovery {
            Discovery::Search => vec![ToolSpec::new("find_tools", "Search for more tools.", &query), call],
            Discovery::Skills => vec![
                ToolSpec::new("find_skills", "Search for a skill: instructions, and the tools for them.", &query),
                ToolSpec::new("load_skill", "Read a skill, and unlock its tools.", &[("name", "The skill's name")]),
                call,
            ],
            Discovery::None => Vec::new(),
        };
        self.advertised.iter().map(|&index| self.catalog.tools[index].spec.clone()).chain(finding).collect()
    }

    /// The tool, or why it can't be called.
    pub(crate) fn tool(&self, name: &str) -> Result<&PermittedTool, String> {
        let Some(index) = self.catalog.tools.iter().position(|tool| tool.is_named(name)) else {
            return Err(self.unavailable_reason(name));
        };
        let found = self.discovery == Discovery::Search || self.unlocked().contains(&index);
        if found || self.advertised.contains(&index) {
            return Ok(&self.catalog.tools[index]);
        }
        Err(format!("`{name}` was not given to this task, and no loaded skill declares it"))
    }

    /// Why no permitted tool goes by `pattern`, if none does.
    pub(crate) fn explain_no_match(&self, pattern: &str) -> Option<String> {
        self.catalog.matching(pattern).is_empty().then(|| self.unavailable_reason(pattern))
    }

    fn unavailable_reason(&self, name: &str) -> String {
        let shown = excerpt(name, self.limits);
        match self.catalog.denied.iter().any(|withheld| withheld == name) {
            true => {
                format!("`{shown}` is not permitted to a sub-agent: it is not read-only, or the operator left it out")
            }
            false => format!("there is no tool `{shown}`"),
        }
    }

    pub(crate) fn find_tools(&self, query: &str) -> String {
        let specs = self.catalog.tools.iter().map(|tool| &tool.spec);
        self.search(query, specs.map(|spec| (&spec.name, &spec.description, Some(&spec.schema))))
    }

    pub(crate) fn find_skills(&self, query: &str) -> String {
        self.search(query, self.skills.0.iter().map(|skill| (&skill.name, &skill.description, None)))
    }

    /// Those with the most of the query's words come first. An empty query matches everything.
    fn search<'s>(
        &self,
        query: &str,
        all: impl Iterator<Item = (&'s String, &'s String, Option<&'s Value>)>,
    ) -> String {
        let query = query.to_lowercase();
        let words: BTreeSet<_> = query.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let scored = all.map(|found| {
            let text = format!("{} {}", found.0, found.1).to_lowercase();
            (words.iter().filter(|word| text.contains(**word)).count(), found)
        });
        let mut hits: Vec<_> = scored.filter(|(score, _)| *score > 0 || words.is_empty()).collect();
        hits.sort_by_key(|(score, _)| std::cmp::Reverse(*score));
        let shown = hits.iter().take(self.limits.size(DISCOVERY_HITS));
        let shown: Vec<_> =
            shown.map(|(_, (name, description, schema))| self.describe(name, description, *schema)).collect();
        json!({"matches": hits.len(), "shown": shown}).to_string()
    }

    fn describe(&self, name: &str, description: &str, schema: Option<&Value>) -> Value {
        let mut entry = json!({"name": name, "description": ellipsize(description, self.limits.size(DISCOVERY_CHARS))});
        if let Some(schema) = schema {
            entry["schema"] = schema.clone();
        }
        entry
    }

    /// Unlocks what `skill` declares, and says what that came to, lest the model learn it one failed call at a time.
    pub(crate) fn unlock(&self, skill: &Skill) -> String {
        if skill.tools.is_empty() {
            return "This skill declares no tools: follow it with those that you have.".into();
        }
        let indexes: BTreeSet<_> = skill.tools.iter().flat_map(|pattern| self.catalog.matching(pattern)).collect();
        let specs = indexes.iter().map(|&index| &self.catalog.tools[index].spec);
        let tools: Value = specs.map(|spec| self.describe(&spec.name, &spec.description, Some(&spec.schema))).collect();
        self.unlocked().extend(indexes);
        let missing = skill.tools.iter().filter_map(|pattern| self.explain_no_match(pattern));
        [format!("Its tools, for call_tool: {tools}")].into_iter().chain(missing).collect::<Vec<_>>().join("\n")
    }

    fn unlocked(&self) -> MutexGuard<'_, BTreeSet<usize>> {
        lock(&self.unlocked)
    }
}
