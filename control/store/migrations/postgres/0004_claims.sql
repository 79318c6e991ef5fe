-- Each host's worker asks for its claimed threads at every sweep, and there are usually none.
CREATE INDEX threads_by_claim ON threads (deployment, host, updated_at) WHERE retiring_at IS NOT NULL;
