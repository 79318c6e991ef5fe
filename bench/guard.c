/* The mock service for ./run's middleware workload: a gRPC service on 127.0.0.1:PORT that does almost nothing, so that the
 * supervisor is what is measured. It denies a request that mentions "/guarded", and allows all others. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <nghttp2/nghttp2.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Messages of proto/middleware.proto, each after gRPC's flag and length. */
static const char MANIFEST[] = "\0\0\0\0\x0a\x1a\x08\x08\x01\x10\x01\x18\x80\x80\x10"; /* HTTP requests of 256 KiB */
static const char YES[] = "\0\0\0\0\x02\x08\x01";                                      /* valid, or ALLOW */
static const char NO[] = "\0\0\0\0\x02\x08\x02";                                       /* DENY */

#define FIELD(name, value) {(uint8_t *)name, (uint8_t *)value, sizeof name - 1, sizeof value - 1, 0}

static int on_header(nghttp2_session *session, const nghttp2_frame *frame, const uint8_t *name, size_t name_size,
                     const uint8_t *value, size_t value_size, uint8_t flags, void *unused) {
    if (strcmp((char *)name, ":path")) return 0;
    const char *answer = strstr((char *)value, "/Describe") ? MANIFEST : YES;
    return nghttp2_session_set_stream_user_data(session, frame->hd.stream_id, (void *)answer);
}

static int on_data(nghttp2_session *session, uint8_t flags, int32_t id, const uint8_t *data, size_t size, void *unused) {
    return memmem(data, size, "/guarded", 8) ? nghttp2_session_set_stream_user_data(session, id, (void *)NO) : 0;
}

static ssize_t give_answer(nghttp2_session *session, int32_t id, uint8_t *out, size_t room, uint32_t *flags,
                           nghttp2_data_source *source, void *unused) {
    const char *answer = nghttp2_session_get_stream_user_data(session, id);
    size_t size = 5 + answer[4];
    if (size > room) return NGHTTP2_ERR_CALLBACK_FAILURE;
    memcpy(out, answer, size);
    *flags = NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
    nghttp2_submit_trailer(session, id, &(nghttp2_nv)FIELD("grpc-status", "0"), 1);
    return size;
}

static int on_frame(nghttp2_session *session, const nghttp2_frame *frame, void *unused) {
    if (frame->hd.type > NGHTTP2_HEADERS || !(frame->hd.flags & NGHTTP2_FLAG_END_STREAM)) return 0;
    nghttp2_nv head[] = {FIELD(":status", "200"), FIELD("content-type", "application/grpc")};
    nghttp2_data_provider body = {.read_callback = give_answer};
    return nghttp2_submit_response(session, frame->hd.stream_id, head, 2, &body);
}

static void serve(int fd, const nghttp2_session_callbacks *callbacks) {
    static uint8_t in[1 << 16];
    nghttp2_session *session;
    nghttp2_session_server_new(&session, callbacks, NULL);
    nghttp2_submit_settings(session, 0, NULL, 0);
    nghttp2_session_set_local_window_size(session, 0, 0, 1 << 30);
    FILE *out = fdopen(fd, "w");
    for (long n; (n = read(fd, in, sizeof in)) > 0 && nghttp2_session_mem_recv(session, in, n) == n; fflush(out))
        for (const uint8_t *frame; (n = nghttp2_session_mem_send(session, &frame)) > 0;) fwrite(frame, 1, n, out);
    fclose(out);
    nghttp2_session_del(session);
}

int main(int argc, char **argv) {
    if (argc != 2) return fputs("usage: guard PORT\n", stderr), 2;
    struct sockaddr_in address = {AF_INET, htons(atoi(argv[1])), {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), one = 1;
    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &one, sizeof one);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 16)) return perror("listen"), 2;
    signal(SIGPIPE, SIG_IGN);
    nghttp2_session_callbacks *callbacks;
    nghttp2_session_callbacks_new(&callbacks);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
    for (;;) serve(accept(listener, NULL, NULL), callbacks); /* a supervisor keeps one connection */
}
