//! This module finds the queries in a GraphQL request, which has its parameters in the URL or in a
//! JSON body.
//!
//! A request can name its operation in several ways at once, and servers differ in which one they
//! prefer. Such a request is accepted only if all the ways agree.

use std::borrow::Cow;

use aws_lc_rs::digest::{SHA256, digest};
use weir_limits::Limits;
use weir_limits::rpc::GRAPHQL_TOKENS;

use super::document::parse_operation;
use super::query::GraphqlQuery;
use crate::content::ContentError::{self, Expected};
use crate::content::require_plain_json;
use crate::http::Request;
use crate::json::{self, Json};
use crate::target::Target;

/// These parameters say what to run. The last three are the names that servers use for the id of a
/// stored document.
const PARAMETERS: [&str; 6] = [
    "query",
    "operationName",
    "extensions",
    "id",
    "documentId",
    "queryId",
];

/// The syntax tree needs at most this much memory for a token, including the nodes above it or an
/// error about it. The worst case that was measured is about 400 bytes, for braces that open and
/// never close.
const BYTES_PER_TOKEN: usize = 512;

/// The value of a parameter, or `None` if it is missing, `null` or empty.
type OptionalText<'a> = Option<Cow<'a, str>>;

/// The parameters of one query, from either a URL or a JSON object.
struct QueryParameters<'a> {
    document: OptionalText<'a>,
    operation_name: OptionalText<'a>,
    extensions: Option<Json<'a>>,
    /// The values of `id`, `documentId` and `queryId`.
    ids: [OptionalText<'a>; 3],
}

/// Parses the queries of one request, and counts the tokens of all their documents against one
/// limit.
struct QueryParser<'a> {
    limits: &'a Limits,
    tokens_used: usize,
}

/// Returns an upper bound on the memory that parsing a request of `length` bytes needs.
pub fn scratch_bytes(length: usize, limits: &Limits) -> usize {
    let max_tokens = length.min(limits.size(GRAPHQL_TOKENS));
    json::scratch_bytes(length).saturating_add(max_tokens * BYTES_PER_TOKEN)
}

/// Parses one request object, such as the `payload` of a `subscribe` message.
pub fn parse_object(object: Json<'_>, limits: &Limits) -> Result<GraphqlQuery, ContentError> {
    QueryParser {
        limits,
        tokens_used: 0,
    }
    .parse_object(object)
}

/// Parses a GET, or a POST of one request object or of a batch. The result has at least one query.
pub fn parse_request(
    head: &Request,
    body: &[u8],
    limits: &Limits,
) -> Result<Vec<GraphqlQuery>, ContentError> {
    let mut parser = QueryParser {
        limits,
        tokens_used: 0,
    };
    let [document, operation_name, extensions, ids @ ..] = url_parameters(&head.target)?;
    match head.method.as_str() {
        "GET" if body.is_empty() => {
            let extensions = match &extensions {
                Some(text) => Some(Json::parse(text.as_bytes(), limits)?),
                None => None,
            };
            Ok(vec![parser.parse_query(QueryParameters {
                document,
                operation_name,
                extensions,
                ids,
            })?])
        }
        "POST" => {
            require_plain_json(&head.fields, body)?;
            let queries = Json::parse(body, limits)?
                .parse_batch(limits, |object| parser.parse_object(object))?;

            // Some servers let the URL override the body, so the URL may not say what to run. It
            // may only repeat the operation's name, which some clients do for their logs.
            let url_has_query =
                document.is_some() || extensions.is_some() || ids.iter().any(Option::is_some);
            let url_has_other_name = |query: &GraphqlQuery| match (query, operation_name.as_deref())
            {
                (GraphqlQuery::Inline(operation), Some(name)) => {
                    operation.name.as_deref() != Some(name)
                }
                _ => false,
            };
            if url_has_query || queries.iter().any(url_has_other_name) {
                return Err(ContentError::TwoOperations);
            }
            Ok(queries)
        }
        _ => Err(ContentError::Method(
            "a GraphQL POST, or a GET without a body",
        )),
    }
}

/// Returns the value of each of [`PARAMETERS`] in the query string. Rejects one that is repeated,
/// or that only a lenient server would recognize.
fn url_parameters(target: &Target) -> Result<[OptionalText<'_>; PARAMETERS.len()], ContentError> {
    // Some servers also split a query string at `;`.
    if target.query().is_some_and(|query| query.contains(';')) {
        return Err(Expected("a query string with `;` percent-encoded"));
    }

    let mut values = [const { None }; PARAMETERS.len()];
    for pair in target.query_pairs() {
        let (key, value) = pair.map_err(|_| Expected("a query string that decodes to UTF-8"))?;
        // PHP and Rack read `extensions[persistedQuery]` as a part of `extensions`.
        let stem = key.split('[').next().unwrap_or_default().trim();
        let Some(index) = PARAMETERS
            .iter()
            .position(|name| json::is_lookalike(stem, name))
        else {
            continue;
        };
        if key != PARAMETERS[index] || values[index].is_some() {
            return Err(ContentError::AmbiguousKey);
        }
        values[index] = Some(value);
    }
    Ok(values.map(|value| value.filter(|value| !value.is_empty())))
}

impl QueryParser<'_> {
    fn parse_object(&mut self, object: Json<'_>) -> Result<GraphqlQuery, ContentError> {
        let [
            document,
            operation_name,
            extensions,
            id,
            document_id,
            query_id,
        ] = object.members(PARAMETERS)?;
        self.parse_query(QueryParameters {
            document: optional_string(document)?,
            operation_name: optional_string(operation_name)?,
            extensions,
            ids: [
                optional_string(id)?,
                optional_string(document_id)?,
                optional_string(query_id)?,
            ],
        })
    }

    fn parse_query(
        &mut self,
        parameters: QueryParameters<'_>,
    ) -> Result<GraphqlQuery, ContentError> {
        let persisted_query = optional_member(parameters.extensions, "persistedQuery")?;
        let hash = optional_string(optional_member(persisted_query, "sha256Hash")?)?;
        let mut ids = parameters.ids.iter().chain([&hash]).flatten().peekable();

        let Some(document) = &parameters.document else {
            let id = ids
                .next()
                .ok_or(Expected("a GraphQL `query`, or the id of a persisted one"))?;
            if ids.any(|other| other != id) {
                return Err(ContentError::TwoOperations);
            }
            return Ok(GraphqlQuery::Persisted(id.as_ref().into()));
        };

        // A server that knows an id may run what it has stored, and ignore the document. So an id
        // must be its hash.
        if ids.peek().is_some() {
            let document_hash = sha256_hex(document);
            if ids.any(|id| !id.eq_ignore_ascii_case(&document_hash)) {
                return Err(ContentError::TwoOperations);
            }
        }

        let operation_name = parameters.operation_name.as_deref();
        let operation =
            parse_operation(document, operation_name, &mut self.tokens_used, self.limits)?;
        Ok(GraphqlQuery::Inline(operation))
    }
}

/// Returns the hash by which a persisted query refers to `document`.
pub(super) fn sha256_hex(document: &str) -> String {
    weir_text::hex(digest(&SHA256, document.as_bytes()))
}

/// Returns a member of `object`, or `None` if the object itself is missing or `null`.
fn optional_member<'a>(
    object: Option<Json<'a>>,
    name: &str,
) -> Result<Option<Json<'a>>, ContentError> {
    match object.and_then(Json::non_null) {
        Some(object) => object.member(name),
        None => Ok(None),
    }
}

/// Reads a string parameter. Clients write `null` or an empty string for a parameter that they
/// leave out.
fn optional_string(value: Option<Json<'_>>) -> Result<OptionalText<'_>, ContentError> {
    let Some(value) = value.and_then(Json::non_null) else {
        return Ok(None);
    };
    let text = value.string().ok_or(Expected(
        "strings for a GraphQL document, its name and its id",
    ))?;
    Ok(if text.is_empty() { None } else { Some(text) })
}
