//! GraphQL requests, reduced to what a rule can ask about.

mod document;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use sha2::{Digest, Sha256};
use weir_limits::Limits;
use weir_limits::rpc::GRAPHQL_TOKENS;

use crate::content::require_plain_json;
use crate::http::Request;
use crate::json::{self, Json};
use crate::{ContentError, Target};

/// The parameters that say what is to run. The last three are names for the id of a stored document.
const PARAMETERS: [&str; 6] = ["query", "operationName", "extensions", "id", "documentId", "queryId"];

/// What the syntax tree takes for a token, with the nodes above it or the error about it. The worst that was measured
/// is about 400, for braces that open and never close.
const BYTES_PER_TOKEN: usize = 512;

/// What a client asks a GraphQL server to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GraphqlQuery {
    /// The chosen operation of a document that was sent.
    Inline(Operation),
    /// The hash or id of a document that the server has stored.
    Persisted(Box<str>),
}

/// One operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation {
    /// Its type.
    pub operation_type: OperationType,
    /// Its name, if it has one.
    pub name: Option<Box<str>>,
    /// The real names of its root fields, through aliases and fragments.
    pub root_fields: Box<[Box<str>]>,
}

/// The type of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are GraphQL's own words")]
pub enum OperationType {
    Query,
    Mutation,
    Subscription,
}

/// The most memory that reading a request of `length` bytes takes.
pub fn scratch_bytes(length: usize, limits: &Limits) -> usize {
    json::scratch_bytes(length).saturating_add(length.min(limits.size(GRAPHQL_TOKENS)) * BYTES_PER_TOKEN)
}

/// Reads one request object, such as the `payload` of a `subscribe` message.
pub fn parse_object(object: Json<'_>, limits: &Limits) -> Result<GraphqlQuery, ContentError> {
    QueryParser { limits, tokens_used: 0 }.parse_object(object)
}

/// Reads a GET, or a POST of one request object or of a batch. There is at least one query.
pub fn parse_request(head: &Request, body: &[u8], limits: &Limits) -> Result<Vec<GraphqlQuery>, ContentError> {
    let mut parser = QueryParser { limits, tokens_used: 0 };
    let [document, name, extensions, ids @ ..] = url_parameters(&head.target)?;
    match head.method.as_str() {
        "GET" if body.is_empty() => {
            let extensions = extensions.as_ref().map(|text| Json::parse(text.as_bytes(), limits)).transpose()?;
            Ok(vec![parser.select_operation(document, name, extensions, ids)?])
        }
        "POST" => {
            require_plain_json(&head.fields, body)?;
            let queries = Json::parse(body, limits)?.parse_batch(limits, |object| parser.parse_object(object))?;
            // Some servers let the URL overrule the body. Some clients repeat the name there, for their logs.
            let agrees = |query: &GraphqlQuery| match query {
                GraphqlQuery::Inline(operation) => name.is_none() || operation.name.as_deref() == name.as_deref(),
                GraphqlQuery::Persisted(_) => true,
            };
            let alone = [document, extensions].iter().chain(&ids).all(Option::is_none);
            if alone && queries.iter().all(agrees) { Ok(queries) } else { Err(ContentError::TwoOperations) }
        }
        _ => Err(ContentError::Method("a GraphQL POST, or a GET without a body")),
    }
}

type OptionalText<'a> = Option<Cow<'a, str>>;

fn url_parameters(target: &Target) -> Result<[OptionalText<'_>; 6], ContentError> {
    // Some servers split a query at `;` too.
    if target.query().is_some_and(|query| query.contains(';')) {
        return Err(ContentError::Expected("a query string with `;` percent-encoded"));
    }
    let mut found = [const { None }; 6];
    for pair in target.query_pairs() {
        let (key, value) = pair.map_err(|_| ContentError::Expected("a query string that decodes to UTF-8"))?;
        // PHP and Rack read `extensions[persistedQuery]` as a part of `extensions`.
        let stem = key.split('[').next().unwrap_or_default().trim();
        if let Some(index) = PARAMETERS.iter().position(|name| json::is_lookalike(stem, name))
            && (key != PARAMETERS[index] || found[index].replace(value).is_some())
        {
            return Err(ContentError::AmbiguousKey);
        }
    }
    Ok(found.map(|value| value.filter(|value| !value.is_empty())))
}

/// Counts tokens over all the documents of a request.
struct QueryParser<'a> {
    limits: &'a Limits,
    tokens_used: usize,
}

impl QueryParser<'_> {
    fn parse_object(&mut self, parse_object: Json<'_>) -> Result<GraphqlQuery, ContentError> {
        let [document, name, extensions, id, document_id, query_id] = parse_object.members(PARAMETERS)?;
        self.select_operation(
            optional_string(document)?,
            optional_string(name)?,
            extensions,
            [optional_string(id)?, optional_string(document_id)?, optional_string(query_id)?],
        )
    }

    fn select_operation(
        &mut self,
        document: OptionalText<'_>,
        name: OptionalText<'_>,
        extensions: Option<Json<'_>>,
        ids: [OptionalText<'_>; 3],
    ) -> Result<GraphqlQuery, ContentError> {
        let hash = optional_string(optional_member(optional_member(extensions, "persistedQuery")?, "sha256Hash")?)?;
        let mut keys = ids.iter().chain([&hash]).flatten();
        let Some(document) = document else {
            let key = keys.next().ok_or(ContentError::Expected("a GraphQL `query`, or the id of a persisted one"))?;
            let agree = keys.all(|other| other == key);
            return if agree { Ok(GraphqlQuery::Persisted((**key).into())) } else { Err(ContentError::TwoOperations) };
        };
        // A server that knows the key may run what it has stored, and not the document beside it.
        let mut digest = None;
        if !keys.all(|key| key.eq_ignore_ascii_case(digest.get_or_insert_with(|| sha256_hex(&document)))) {
            return Err(ContentError::TwoOperations);
        }
        document::parse_operation(&document, name.as_deref(), &mut self.tokens_used, self.limits)
            .map(GraphqlQuery::Inline)
    }
}

fn sha256_hex(document: &str) -> String {
    weir_text::hex(Sha256::digest(document))
}

fn optional_member<'a>(object: Option<Json<'a>>, name: &str) -> Result<Option<Json<'a>>, ContentError> {
    let Some(object) = object.filter(|object| !object.is_null()) else { return Ok(None) };
    object.members([name]).map(|[found]| found)
}

/// Clients write `null` or an empty string for what they leave out.
fn optional_string(value: Option<Json<'_>>) -> Result<OptionalText<'_>, ContentError> {
    let Some(value) = value.filter(|value| !value.is_null()) else { return Ok(None) };
    let text = value.string().ok_or(ContentError::Expected("strings for a GraphQL document, its name and its id"))?;
    Ok(Some(text).filter(|text| !text.is_empty()))
}
