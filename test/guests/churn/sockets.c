// Operations on channels whose two ends are in this process. Most have unread data at any time.
#include "churn.h"
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { CHANNELS = 10, MOST_UNREAD = 24 << 10, MOST_MESSAGES = 6, CHUNK = 4 << 10 };
// What has not arrived after this long is lost.
enum { PATIENCE_MILLISECONDS = 20000 };
enum kind { TCP, UNIX_ACCEPTED, UNIX_PAIR, PIPE, UDP, UNIX_DATAGRAMS, UNIX_PACKETS, KINDS };
enum { READER, WRITER };

static const char *const kind_names[] = {"TCP", "an accepted Unix stream", "a Unix stream pair", "a pipe", "UDP", "Unix datagrams", "Unix packets"};

#define OF(kind) (1 << (kind))
#define OPTION(kinds, level, name, least, most) {#name, kinds, level, name, least, most}
static const struct option {
	const char *name;
	int kinds, level, number, least, most;
} options[] = {
	OPTION(~OF(PIPE), SOL_SOCKET, SO_PRIORITY, 0, 6),
	OPTION(~OF(PIPE), SOL_SOCKET, SO_SNDBUF, 64 << 10, 100 << 10),
	OPTION(OF(TCP), SOL_SOCKET, SO_KEEPALIVE, 0, 1),
	OPTION(OF(TCP), IPPROTO_TCP, TCP_NODELAY, 0, 1),
	OPTION(OF(TCP), IPPROTO_TCP, TCP_KEEPIDLE, 100, 999),
	OPTION(OF(TCP), IPPROTO_TCP, TCP_KEEPCNT, 5, 20),
	OPTION(OF(TCP), IPPROTO_TCP, TCP_USER_TIMEOUT, 600000, 900000),
	OPTION(OF(TCP), IPPROTO_TCP, TCP_NOTSENT_LOWAT, 64 << 10, 128 << 10),
	OPTION(OF(TCP) | OF(UDP), IPPROTO_IP, IP_TTL, 2, 255),
	OPTION(OF(UDP), IPPROTO_IP, IP_PKTINFO, 0, 1),
	OPTION(OF(UDP), IPPROTO_IP, IP_RECVTOS, 0, 1),
	OPTION(OF(UDP), IPPROTO_IP, IP_MTU_DISCOVER, 0, 3),
	OPTION(OF(UDP), IPPROTO_IP, IP_MULTICAST_TTL, 0, 9),
	OPTION(OF(UDP), SOL_SOCKET, SO_BROADCAST, 0, 1),
	OPTION(OF(UDP), SOL_SOCKET, SO_TIMESTAMP, 0, 1),
};

struct channel {
	enum kind kind;
	int end[2];
	// sent and received count the bytes of a stream, or else messages.
	uint64_t key, sent, received;
	bool shut;
	struct { bool set; int value; } option[2][COUNT(options)];
};

static _Thread_local struct channel channels[CHANNELS];
static _Thread_local bool streams;
static _Thread_local int tcp_listener, unix_listener;

static struct channel *some_channel(void) { return &channels[below(CHANNELS)]; }

static int new_socket(int family, int type) {
	int fd = socket(family, type | SOCK_CLOEXEC, 0);
	MUST(fd >= 0);
	return fd;
}

static int on_loopback(int type) {
	int fd = new_socket(AF_INET, type);
	struct sockaddr_in any_port = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	MUST(bind(fd, (struct sockaddr *)&any_port, sizeof any_port) == 0);
	return fd;
}

static void connect_to(int fd, int peer) {
	struct sockaddr_storage address;
	socklen_t size = sizeof address;
	MUST(getsockname(peer, (struct sockaddr *)&address, &size) == 0);
	MUST(connect(fd, (struct sockaddr *)&address, size) == 0);
}

static void await_input(const struct channel *c, int fd) {
	int ready = poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, PATIENCE_MILLISECONDS);
	EXPECT(ready == 1, "%s: poll gives %d, with %lu received of %lu", kind_names[c->kind], ready, c->received, c->sent);
}

static void open_channel(struct channel *c) {
	*c = (struct channel){.kind = streams ? below(UDP) : UDP + below(KINDS - UDP), .key = draw()};
	if (c->kind == TCP || c->kind == UNIX_ACCEPTED) {
		int listener = c->kind == TCP ? tcp_listener : unix_listener;
		connect_to(c->end[WRITER] = new_socket(c->kind == TCP ? AF_INET : AF_UNIX, SOCK_STREAM), listener);
		await_input(c, listener);
		MUST((c->end[READER] = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0);
	} else if (c->kind == UDP) {
		connect_to(c->end[WRITER] = on_loopback(SOCK_DGRAM), c->end[READER] = on_loopback(SOCK_DGRAM));
	} else if (c->kind == PIPE) {
		MUST(pipe2(c->end, O_CLOEXEC) == 0);
	} else {
		MUST(socketpair(AF_UNIX, (c->kind == UNIX_PAIR ? SOCK_STREAM : c->kind == UNIX_PACKETS ? SOCK_SEQPACKET : SOCK_DGRAM) | SOCK_CLOEXEC, 0, c->end) == 0);
	}
	MUST(fcntl(c->end[WRITER], F_SETFL, O_NONBLOCK) == 0);
}

static size_t message_size(const struct channel *c, uint64_t number) { return 1 + scramble(c->key ^ number) % 1200; }

static bool send_some(void) {
	unsigned char data[CHUNK];
	struct channel *c = some_channel();
	if (c->shut || c->sent - c->received >= (streams ? MOST_UNREAD : MOST_MESSAGES)) return false;
	size_t size = streams ? 1 + below(CHUNK) : message_size(c, c->sent);
	fill_bytes(data, size, c->key, c->sent);
	ssize_t sent = write(c->end[WRITER], data, size);
	if (sent < 0 && errno == EAGAIN) return false;
	EXPECT(sent > 0, "%s: write: %m", kind_names[c->kind]);
	c->sent += streams ? sent : 1;
	return true;
}

static bool comes_next(const struct channel *c, const unsigned char *got, ssize_t size) {
	unsigned char want[CHUNK];
	if (size <= 0 || c->received + (streams ? size : 1) > c->sent) return false;
	fill_bytes(want, size, c->key, c->received);
	return !memcmp(got, want, size) && (streams || (size_t)size == message_size(c, c->received));
}

static void receive(struct channel *c) {
	unsigned char got[CHUNK];
	await_input(c, c->end[READER]);
	ssize_t size = read(c->end[READER], got, streams ? 1 + below(CHUNK) : CHUNK);
	EXPECT(size > 0, "%s: read gives %zd (%m), with %lu received of %lu", kind_names[c->kind], size, c->received, c->sent);
	EXPECT(comes_next(c, got, size), "%s: %zd wrong bytes, with %lu received of %lu", kind_names[c->kind], size, c->received, c->sent);
	c->received += streams ? size : 1;
}

static bool receive_some(void) {
	struct channel *c = some_channel();
	if (c->received == c->sent) return false;
	receive(c);
	return true;
}

// drain requires all that was sent, and then an end or silence.
static void drain(struct channel *c) {
	char extra;
	while (c->received < c->sent) receive(c);
	if (c->shut) {
		await_input(c, c->end[READER]);
		EXPECT(read(c->end[READER], &extra, 1) == 0, "%s does not end where it was shut down", kind_names[c->kind]);
	} else {
		struct pollfd idle = {.fd = c->end[READER], .events = POLLIN | POLLRDHUP};
		EXPECT(poll(&idle, 1, 0) == 0, "%s has the events %#x after all was read", kind_names[c->kind], idle.revents);
	}
}

static bool shut_down(void) {
	struct channel *c = some_channel();
	if (c->shut || !streams || c->kind == PIPE) return false;
	MUST(shutdown(c->end[WRITER], SHUT_WR) == 0);
	return c->shut = true;
}

static int read_option(int fd, const struct option *o) {
	int value;
	EXPECT(getsockopt(fd, o->level, o->number, &value, &(socklen_t){sizeof value}) == 0, "read %s: %m", o->name);
	return value;
}

static void check_options(const struct channel *c) {
	for (int end = READER; end <= WRITER; end++)
		for (size_t i = 0; i < COUNT(options); i++) {
			if (!c->option[end][i].set) continue;
			int value = read_option(c->end[end], &options[i]);
			EXPECT(value == c->option[end][i].value, "%s: %s is %d, not %d", kind_names[c->kind], options[i].name, value, c->option[end][i].value);
		}
}

static bool set_option(void) {
	struct channel *c = some_channel();
	size_t i = below(COUNT(options)), end = below(2);
	const struct option *o = &options[i];
	if (!(o->kinds & OF(c->kind))) return false;
	check_options(c);
	int value = o->least + below(o->most - o->least + 1);
	EXPECT(setsockopt(c->end[end], o->level, o->number, &value, sizeof value) == 0, "set %s: %m", o->name);
	c->option[end][i].set = true;
	c->option[end][i].value = read_option(c->end[end], o);
	return true;
}

static bool replace_channel(void) {
	struct channel *c = some_channel();
	check_options(c);
	drain(c);
	MUST(close(c->end[READER]) == 0 && close(c->end[WRITER]) == 0);
	open_channel(c);
	return true;
}

static void begin(const char *carried) {
	if ((streams = !strcmp(carried, "streams"))) {
		struct sockaddr_un path = {.sun_family = AF_UNIX, .sun_path = "/tmp/churn.socket"};
		MUST(listen(tcp_listener = on_loopback(SOCK_STREAM), 4) == 0);
		MUST(bind(unix_listener = new_socket(AF_UNIX, SOCK_STREAM), (struct sockaddr *)&path, sizeof path) == 0 && listen(unix_listener, 4) == 0);
	}
	for (size_t i = 0; i < CHANNELS; i++) open_channel(&channels[i]);
}

static void audit(void) {
	for (size_t i = 0; i < CHANNELS; i++) {
		check_options(&channels[i]);
		drain(&channels[i]);
	}
}

struct trade socket_trade = {begin, audit, (struct operation[]){
	{"send", 30, send_some}, {"receive", 20, receive_some}, {"setsockopt", 30, set_option}, {"shutdown", 2, shut_down}, {"connect", 2, replace_channel}, {0},
}};
