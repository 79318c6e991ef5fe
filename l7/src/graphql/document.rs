//! This module parses a GraphQL document, and reduces it to the one operation that the server will
//! run.

use std::collections::{BTreeSet, HashMap};

use apollo_parser::Parser;
use apollo_parser::cst::{self, Definition, Selection, SelectionSet};
use weir_limits::Limits;
use weir_limits::rpc::{GRAPHQL_DEPTH, GRAPHQL_TOKENS};

use super::query::{Operation, OperationType};
use crate::content::ContentError;

/// Parses the document `text`, and returns the operation named `operation_name`, or else its only
/// operation.
///
/// `tokens_used` counts the tokens of all documents in the request, because the limit applies to
/// their sum.
pub(super) fn parse_operation(
    text: &str,
    operation_name: Option<&str>,
    tokens_used: &mut usize,
    limits: &Limits,
) -> Result<Operation, ContentError> {
    // The parser counts the end of the text as a token.
    let tokens_left = limits.size(GRAPHQL_TOKENS).saturating_sub(*tokens_used) + 1;
    let tree = Parser::new(text)
        .recursion_limit(limits.size(GRAPHQL_DEPTH))
        .token_limit(tokens_left)
        .parse();
    limits.check(GRAPHQL_DEPTH, tree.recursion_limit().high)?;
    *tokens_used += tree.token_limit().high.saturating_sub(1);
    // `high` is the highest count that the parser reached.
    limits.check(GRAPHQL_TOKENS, *tokens_used)?;
    if tree.errors().next().is_some() {
        return Err(ContentError::Syntax);
    }

    let mut selected = None;
    let mut fragments = HashMap::new();
    for definition in tree.document().definitions() {
        match definition {
            Definition::OperationDefinition(operation) => {
                let is_requested = match operation_name {
                    Some(requested) => operation
                        .name()
                        .is_some_and(|name| name.text() == requested),
                    None => true,
                };
                if is_requested && selected.replace(operation).is_some() {
                    return Err(ContentError::OperationName);
                }
            }
            Definition::FragmentDefinition(fragment) => {
                let name = name_text(fragment.fragment_name().and_then(|name| name.name()))?;
                if fragments.insert(name, fragment.selection_set()).is_some() {
                    return Err(ContentError::Fragment);
                }
            }
            _ => return Err(ContentError::Syntax),
        }
    }

    let selected = selected.ok_or(ContentError::OperationName)?;
    let operation_type = match selected.operation_type() {
        Some(keyword) if keyword.mutation_token().is_some() => OperationType::Mutation,
        Some(keyword) if keyword.subscription_token().is_some() => OperationType::Subscription,
        _ => OperationType::Query,
    };
    let root_fields = root_fields(selected.selection_set(), fragments)?;
    Ok(Operation {
        operation_type,
        name: name_text(selected.name()).ok(),
        root_fields,
    })
}

/// Returns the sorted, distinct names of the fields in `root`, following fragments.
///
/// A fragment's selections are taken out of the map when it is first spread, so cycles and fan-out
/// cost nothing.
fn root_fields(
    root: Option<SelectionSet>,
    mut fragments: HashMap<Box<str>, Option<SelectionSet>>,
) -> Result<Box<[Box<str>]>, ContentError> {
    let mut fields = BTreeSet::new();
    let mut pending = Vec::from_iter(root);
    while let Some(set) = pending.pop() {
        for selection in set.selections() {
            match selection {
                Selection::Field(field) => {
                    fields.insert(name_text(field.name())?);
                }
                Selection::InlineFragment(fragment) => pending.extend(fragment.selection_set()),
                Selection::FragmentSpread(spread) => {
                    let name = name_text(spread.fragment_name().and_then(|name| name.name()))?;
                    let selections = fragments.get_mut(&name).ok_or(ContentError::Fragment)?;
                    pending.extend(selections.take());
                }
            }
        }
    }

    if fields.is_empty() {
        return Err(ContentError::Syntax);
    }
    Ok(fields.into_iter().collect())
}

fn name_text(name: Option<cst::Name>) -> Result<Box<str>, ContentError> {
    let token = name
        .and_then(|name| name.ident_token())
        .ok_or(ContentError::Syntax)?;
    Ok(token.text().into())
}
