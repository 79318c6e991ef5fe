//! Policy files compiled into a matcher: facts in, a decision and its source line out.
