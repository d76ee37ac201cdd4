package programs

// abRound makes 500 requests. ab would exit 0 although some failed.
const abRound = `ab -q -k -s 60 -c 4 -n 500 $url >out 2>&1
	grep -qE '^Complete requests: +500$' out; grep -qE '^Failed requests: +0$' out; if grep Non-2xx out; then false; fi`

// The servers in testdata/programs count the requests for /hit, and answer /state with that count if their memory is sound.
const (
	prepareCounter = `url=http://$SERVER:8080/hit`
	verifyCounter  = `same "$(curl -sS http://$SERVER:8080/state)" $((rounds * 500))`
)

var httpTools = inBin("ab", "curl")

// python returns the paths of the interpreter and of some packages.
func python(packages ...string) []string {
	paths := []string{"usr/bin/python3", "usr/lib/python3.13"}
	for _, name := range packages {
		paths = append(paths, "usr/lib/python3/dist-packages/"+name)
	}
	return paths
}

// prepareDialogue connects the client's descriptor 3 to port 5000. ask sends a line there, and requires a line in answer.
const prepareDialogue = `exec 3<>/dev/tcp/$SERVER/5000; ask() { echo "$1" >&3; read -r answer <&3; same "${answer%$'\r'}" "$2"; }
	`

var nginxProgram = program{
	name: "nginx", debianPackage: "nginx", load: "`ab`, with keep-alive", checked: "The same workers; one log line for each request",
	files: []string{"usr/sbin/nginx", "var/lib/nginx", "var/log/nginx", "var/www"}, tools: httpTools, port: 80,
	serve: `exec nginx -g 'daemon off;'`, keepRoot: `sed -i 's/^user .*/user root;/' /etc/nginx/nginx.conf`,
	prepare: `url=http://$SERVER/; curl -fsS $url >page`, round: abRound, verify: `curl -fsS $url | cmp - page`,
	inspect: `[ $(grep -c ApacheBench /var/log/nginx/access.log) = $((rounds * 500)) ]`,
}

var haproxyProgram = program{
	name: "HAProxy", debianPackage: "haproxy", load: "`ab`, through to a backend", checked: "The same worker, in its chroot; a stick table counts every request",
	files: []string{"usr/sbin/haproxy", "var/lib/haproxy"}, tools: httpTools, port: 8080,
	keepRoot: `sed -i -E '/^\s(user|group) /d' /etc/haproxy/haproxy.cfg`,
	serve: `mkdir -p /run/haproxy; printf '%s\n' "listen front" "bind $IP:8080" "server back 127.0.0.1:8081" \
			"frontend back" "bind 127.0.0.1:8081" "stick-table type integer size 1 store http_req_cnt" \
			"http-request track-sc0 int(1) if { path /hit }" \
			"http-request return status 200 content-type text/plain string ok if { path /hit }" \
			"http-request return status 200 content-type text/plain lf-string %[int(1),table_http_req_cnt]" >>/etc/haproxy/haproxy.cfg
		exec haproxy -W -db -f /etc/haproxy/haproxy.cfg`,
	prepare: prepareCounter, round: abRound, verify: verifyCounter,
}

var jvmProgram = program{
	name: "JVM", debianPackage: "openjdk-21-jre-headless", load: "`ab`, on a server with a 512 MiB heap",
	checked: "Every request counted once; checksums of 300 MiB of live objects",
	files:   []string{"usr/bin/java", "usr/lib/jvm"}, source: "Server.java", tools: httpTools, port: 8080,
	serve:   `exec java -Xms512m -Xmx512m /Server.java`,
	prepare: prepareCounter, round: abRound, verify: verifyCounter,
}

var nodeProgram = program{
	name: "Node.js", debianPackage: "nodejs", load: "`ab`, with keep-alive", checked: "Every request counted once, in memory and in a file",
	files: []string{"usr/bin/node", "usr/share/nodejs"}, source: "server.js", tools: httpTools, port: 8080,
	serve:   `exec node /server.js`,
	prepare: prepareCounter, round: abRound, verify: verifyCounter,
}

var gunicornProgram = program{
	name: "Gunicorn", debianPackage: "gunicorn", load: "`ab`, on three workers", checked: "The same workers; every request counted once, in shared memory",
	files: append(python("gunicorn*", "packaging"), "usr/bin/gunicorn"), source: "app.py", tools: httpTools, port: 8080,
	serve:   `exec gunicorn --bind $IP:8080 --workers 3 --preload app:app`,
	prepare: prepareCounter, round: abRound, verify: verifyCounter,
}

var pumaProgram = program{
	name: "Puma", debianPackage: "puma", load: "`ab`, on a Rack application", checked: "Every request counted once",
	files:  append(inBin("puma", "ruby", "env"), "usr/lib/ruby", "usr/lib/*-linux-gnu/ruby*", "usr/share/rubygems-integration"),
	source: "config.ru", tools: httpTools, port: 8080,
	serve:   `exec puma --bind tcp://$IP:8080 /config.ru`,
	prepare: prepareCounter, round: abRound, verify: verifyCounter,
}

var phpProgram = program{
	name: "PHP", debianPackage: "php8.4-cli", load: "`ab`, on the built-in server", checked: "Every request counted once, in a session",
	files: append(inBin("php"), "usr/lib/php", "var/lib/php", "usr/share/zoneinfo/UTC"), source: "count.php", tools: httpTools, port: 8080,
	serve:   `exec php -S $IP:8080 /count.php`,
	prepare: prepareCounter, round: abRound, verify: verifyCounter,
}

var erlangProgram = program{
	name: "Erlang", debianPackage: "erlang-base", load: "Timers and messages, round a ring of 1,000 processes", checked: "Each process counts every message once",
	files: append(inBin("escript", "erl", "dirname", "basename"), "usr/lib/erlang"), source: "ring.escript", port: 5000,
	serve:   `exec escript /ring.escript`,
	prepare: prepareDialogue, round: `ask go $((rounds * 1000 + 1000))`, verify: `ask go $((rounds * 1000 + 1000))`,
}

// These are for a server of the files in a folder, which logs to /tmp/access.
const (
	preparePage = `url=http://$SERVER:8080/; curl -fsS $url >page`
	verifyPage  = `curl -fsS $url | cmp - page`
	// A server may write its log every few seconds.
	inspectAccess = `for _ in 1 2 3 4 5 6 7 8 9 10; do [ $(grep -c ApacheBench /tmp/access) -ge $((rounds * 500)) ] || sleep 1; done
		[ $(grep -c ApacheBench /tmp/access) = $((rounds * 500)) ]`
)

var caddyProgram = program{
	name: "Caddy", debianPackage: "caddy", load: "`ab`, with keep-alive", checked: "One log line for each request",
	files: []string{"usr/bin/caddy", "usr/share/caddy"}, tools: httpTools, port: 8080,
	serve:   `exec caddy file-server --listen :8080 --root /usr/share/caddy --access-log 2>/tmp/access`,
	prepare: preparePage, round: abRound, verify: verifyPage, inspect: inspectAccess,
}

var lighttpdProgram = program{
	name: "lighttpd", debianPackage: "lighttpd", load: "`ab`, with keep-alive", checked: "One log line for each request",
	files: []string{"usr/sbin/lighttpd", "usr/lib/lighttpd/mod_accesslog.so", "usr/share/lighttpd/index.html"}, tools: httpTools, port: 8080,
	serve: `printf '%s\n' "server.bind = \"$IP\"" 'server.port = 8080' 'server.document-root = "/usr/share/lighttpd"' 'index-file.names = ("index.html")' \
			'server.modules = ("mod_accesslog")' 'accesslog.filename = "/tmp/access"' >/tmp/conf
		exec lighttpd -D -f /tmp/conf`,
	prepare: preparePage, round: abRound, verify: verifyPage, inspect: inspectAccess,
}

var rsyncProgram = program{
	name: "rsync", debianPackage: "rsync", load: "`rsync`, slowly uploading a tree and fetching it again", checked: "The same tree comes back",
	files: inBin("rsync"), tools: inBin("rsync", "diff", "rm"), port: 873,
	serve: `mkdir /srv; printf '%s\n' '[tree]' 'path = /srv' 'read only = no' 'uid = 0' 'gid = 0' >/etc/rsyncd.conf
		exec rsync --daemon --no-detach --address=$IP`,
	prepare: `mkdir tree; for i in $(seq 20); do head -c 50000 /dev/urandom >tree/$i; done`,
	round: `head -c $((600000 + rounds)) /dev/urandom >tree/$((rounds % 20)); rsync -a --bwlimit=400 tree/ $SERVER::tree >out 2>&1
		rm -rf copy; rsync -a $SERVER::tree copy >out 2>&1; diff -r tree copy`,
	verify: `same "$(rsync -a --checksum --dry-run --itemize-changes tree/ $SERVER::tree)" ""`,
}

var natsProgram = program{
	name: "NATS", debianPackage: "nats-server", load: "Publishing to a subscription", checked: "Every message once, in order, over one connection",
	files: []string{"usr/sbin/nats-server"}, port: 5000,
	serve: `exec nats-server --addr $IP --port 5000`,
	prepare: `exec 3<>/dev/tcp/$SERVER/5000; read -r info <&3; printf 'CONNECT {"verbose":false}\r\nSUB count 1\r\n' >&3
		next() { while read -r line <&3; line=${line%$'\r'}; [ "$line" = PING ]; do printf 'PONG\r\n' >&3; done; }`,
	round: `numbers=$(seq $((rounds * 100)) $((rounds * 100 + 99))); for n in $numbers; do printf 'PUB count %d\r\n%s\r\n' ${#n} $n >&3; done
		for n in $numbers; do next; same "$line" "MSG count 1 ${#n}"; next; same "$line" $n; done`,
	verify: `printf 'PING\r\n' >&3; next; same "$line" PONG`,
}

var beanstalkdProgram = program{
	name: "beanstalkd", debianPackage: "beanstalkd", load: "Putting, reserving and deleting jobs", checked: "Every job once, in order; a job stays reserved",
	files: inBin("beanstalkd"), port: 5000,
	serve: `exec beanstalkd -l $IP -p 5000`,
	prepare: prepareDialogue + `put() { ask "put 0 0 9999 ${#1}"$'\r\n'$1$'\r' "INSERTED $1"; }
		reserve() { ask $'reserve\r' "RESERVED $1 ${#1}"; read -r body <&3; same "$body" $1$'\r'; }; put 1; reserve 1; put 2`,
	round:  `for n in $(seq $((rounds * 20 + 2)) $((rounds * 20 + 21))); do put $((n + 1)); reserve $n; ask "delete $n"$'\r' DELETED; done`,
	verify: `ask $'release 1 0 0\r' RELEASED; reserve 1`,
}

var mosquittoProgram = program{
	name: "Mosquitto", debianPackage: "mosquitto", load: "`mosquitto_pub` and `mosquitto_sub`, QoS 2",
	checked: "Every message once, in order, over one connection; a retained message",
	files:   []string{"usr/sbin/mosquitto", "var/lib/mosquitto", "var/log/mosquitto"}, tools: inBin("mosquitto_pub", "mosquitto_sub"), port: 1883,
	keepRoot: `echo 'user root' >/etc/mosquitto/conf.d/root.conf`,
	serve: `printf '%s\n' "listener 1883 $IP" "allow_anonymous true" >/etc/mosquitto/conf.d/listen.conf
		exec mosquitto -c /etc/mosquitto/mosquitto.conf`,
	prepare: `mosquitto_pub -h $SERVER -q 2 -t count -r -m 0; mosquitto_sub -h $SERVER -q 2 -t count -i reader >seen 2>&1 &
		await() { until grep -qx $1 seen; do sleep 0.1; done; }; await 0`,
	round:   `seq $((rounds * 100 + 1)) $((rounds * 100 + 100)) | mosquitto_pub -h $SERVER -q 2 -t count -l >out 2>&1; await $((rounds * 100 + 100))`,
	verify:  `seq 0 $((rounds * 100)) | cmp - seen; same "$(mosquitto_sub -h $SERVER -t count -C 1)" 0`,
	inspect: `[ $(grep -c 'connected .* as reader' /var/log/mosquitto/mosquitto.log) = 1 ]`,
}

var rabbitmqProgram = program{
	name: "RabbitMQ", debianPackage: "rabbitmq-server", load: "`amqp-publish` and `amqp-consume`",
	checked: "Every message once, in order, over one connection; a backlog of transient messages",
	files: append(inBin("basename", "dirname", "readlink", "expr", "uname", "id", "env", "df", "getconf", "erl"),
		"usr/lib/erlang", "usr/lib/rabbitmq", "var/lib/rabbitmq", "var/log/rabbitmq", "usr/lib/locale/C.utf8"),
	tools: inBin("amqp-declare-queue", "amqp-publish", "amqp-consume"), port: 5672, keepRoot: "user=root",
	serve: `echo 'loopback_users = none' >/etc/rabbitmq/rabbitmq.conf; export HOME=/var/lib/rabbitmq LANG=C.UTF-8; cd
		exec setpriv --reuid=${user:-rabbitmq} --regid=${user:-rabbitmq} --init-groups /usr/lib/rabbitmq/bin/rabbitmq-server`,
	prepare: `to="--url=amqp://guest:guest@$SERVER"; for queue in backlog live; do amqp-declare-queue $to -d -q $queue; done
		seq 50 | amqp-publish $to -r backlog -l; amqp-consume $to -q live cat >seen 2>&1 &`,
	round: `seq $((rounds * 20 + 1)) $((rounds * 20 + 20)) | amqp-publish $to -r live -p -l >out 2>&1
		until grep -qx $((rounds * 20 + 20)) seen; do kill -0 $!; sleep 0.1; done`,
	verify: `seq $((rounds * 20)) | cmp - seen; amqp-consume $to -q backlog -c 50 cat | cmp - <(seq 50)`,
}
