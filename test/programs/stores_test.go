package programs

import (
	corev1 "k8s.io/api/core/v1"

	. "drover.dev/drover/test/harness"
)

var redisProgram = program{
	name: "Redis", debianPackage: "redis-server", load: "`redis-benchmark`", checked: "Every `INCR` counted once; a 4 MB value; run ID",
	files: append(inBin("redis-server"), "var/lib/redis"), tools: inBin("redis-cli", "redis-benchmark"), port: 6379,
	serve: `cd /var/lib/redis; exec redis-server --bind $IP --protected-mode no`,
	prepare: `cli() { redis-cli -e -h $SERVER "$@"; }
		head -c 3000000 /dev/urandom | base64 -w0 >blob; cli -x set blob <blob; run=$(cli info server | grep run_id)`,
	round:  `redis-benchmark -h $SERVER -c 8 -n 4000 -q incr hits >out 2>&1`,
	verify: `same "$(cli get hits)" $((rounds * 4000)); echo >>blob; cli get blob | cmp - blob; same "$(cli info server | grep run_id)" "$run"`,
}

// The first save begins as the pod resumes, with its memory still loading. From then on one follows another, so the second move finds a child at work.
var savingRedisProgram = program{
	name: "Redis, saving", debianPackage: "redis-server", load: "`BGSAVE` right after one move and throughout the next; 256 MiB of data under a limit of 384",
	checked: "No save is killed or fails; the data; `redis-check-rdb`",
	files:   append(inBin("redis-server", "redis-check-rdb", "bash"), "var/lib/redis"), source: "save.bash", tools: inBin("redis-cli"), port: 6379,
	adjust: func(pod *corev1.Pod) { LimitMemory(&pod.Spec.Containers[0], "384Mi") },
	serve:  `cd /var/lib/redis; bash /save.bash & exec redis-server --protected-mode no >/tmp/log`,
	prepare: `cli() { redis-cli -e -h $SERVER "$@"; }
		each() { for from in $(seq 0 4096 61440); do same "$(cli eval "for i = $from, $from + 4095 do
			local value = string.rep(redis.sha1hex(i), 100); $1 end return 'ok'" 0)" ok; done; }
		each "redis.call('set', i, value)"`,
	round:  `same "$(cli incr hits)" $((rounds + 1)); sleep 0.2`,
	verify: `each "if redis.call('get', i) ~= value then return i end"; until cli info persistence | grep -E '^rdb_saves:([2-9]|[0-9]{2})' >out; do sleep 0.2; done`,
	inspect: `if grep -E 'terminated by signal|saving error' /tmp/log; then false; fi; [ $(grep -c resumed /tmp/resumes) -ge 2 ]
		redis-check-rdb /var/lib/redis/dump.rdb | grep '65537 keys read'`,
}

var valkeyProgram = program{
	name: "Valkey", debianPackage: "valkey-server", load: "`valkey-benchmark`", checked: "Every `INCR` counted once; a client stays blocked in `BLPOP`",
	files: append(inBin("valkey-server"), "var/lib/valkey"), tools: inBin("valkey-cli", "valkey-benchmark"), port: 6379,
	serve:   `cd /var/lib/valkey; exec valkey-server --bind $IP --protected-mode no`,
	prepare: `cli() { valkey-cli -e -h $SERVER "$@"; }; cli blpop late 0 >popped & blocked=$!`,
	round:   `valkey-benchmark -h $SERVER -c 8 -n 4000 -q incr hits >out 2>&1`,
	verify:  `same "$(cli get hits)" $((rounds * 4000)); cli rpush late 4711 >out; wait $blocked; same "$(tail -n 1 popped)" 4711`,
}

var memcachedProgram = program{
	name: "memcached", debianPackage: "memcached", load: "`memcaslap`, verifying", checked: "No miss or wrong value; a 500 kB value",
	files: inBin("memcached"), tools: inBin("memcaslap", "memccp", "memccat"), port: 11211,
	serve: `exec memcached -u ${user:-memcache} -l $IP`, keepRoot: "user=root",
	prepare: `head -c 375000 /dev/urandom | base64 -w0 >blob; memccp --servers=$SERVER blob`,
	round: `memcaslap -s $SERVER:11211 -T 1 -c 4 -x 4000 -X 64 -v 1 >out 2>&1
		same "$(grep -cE '^(get_misses|verify_misses|verify_failed): 0$' out)" 3; grep -q 'Ops: 4000 ' out`,
	verify: `memccat --servers=$SERVER --file=copy blob; cmp copy blob`,
}

var etcdProgram = program{
	name: "etcd", debianPackage: "etcd-server", load: "`etcdctl put` and `watch`", checked: "The watch saw every write once, in order; the key's version",
	files: append(inBin("etcd"), "var/lib/etcd"), tools: inBin("etcdctl"), port: 2379,
	serve: `cd /var/lib/etcd; exec etcd --listen-client-urls http://$IP:2379 --advertise-client-urls http://$IP:2379`,
	prepare: `export ETCDCTL_ENDPOINTS=$SERVER:2379 ETCDCTL_DIAL_TIMEOUT=60s
		etcdctl watch --rev=1 key >seen 2>&1 &`,
	round: `for i in 1 2 3 4 5; do etcdctl --command-timeout=60s put key $((rounds * 5 + i)) >out 2>&1; done`,
	verify: `until grep -qx $((rounds * 5)) seen; do sleep 0.1; done; grep -vxE 'PUT|key' seen | cmp - <(seq $((rounds * 5)))
		same "$(etcdctl get key -w fields | grep Version)" "\"Version\" : $((rounds * 5))"`,
}

var prometheusProgram = program{
	name: "Prometheus", debianPackage: "prometheus", load: "Scraping itself; `promtool query`", checked: "Old samples unchanged; scraping goes on; no reload",
	files: append(inBin("prometheus"), "var/lib/prometheus"), tools: inBin("promtool", "sort"), port: 9090,
	serve: `exec prometheus`,
	prepare: `query() { promtool query instant "${@:2}" http://$SERVER:9090 "$1"; }
		until query 'count_over_time(up{job="prometheus"}[1m]) > 1' 2>out | grep '=>' >out; do sleep 0.5; done
		then=$((EPOCHSECONDS - 2)); past() { query 'sort_desc(sum by (__name__) ({__name__=~"go_.*"}) > 0)' --time=$then | sort; }
		past >before; grep -q go_goroutines before
		loaded() { query prometheus_config_last_reload_success_timestamp_seconds | sed 's/ @.*//'; }; first=$(loaded)`,
	round: `past | cmp - before`,
	verify: `now=$EPOCHSECONDS; until query "timestamp(up{job='prometheus'} == 1) > $now" | grep '=>' >out; do sleep 0.5; done
		same "$(loaded)" "$first"`,
}

var sqliteProgram = program{
	name: "SQLite", debianPackage: "sqlite3", load: "`sqlite3`, inserting inside one transaction",
	checked: "The lock is held; rollback to a savepoint; commit; `integrity_check`",
	files:   inBin("sqlite3", "nc", "mkfifo"), port: 5000,
	serve: `cd /tmp; mkfifo in out; nc -lk 5000 <out >in & exec sqlite3 -bail db >out <in`,
	prepare: prepareDialogue + `rows() { echo "insert into t(b) select randomblob(1000) from generate_series(1, $1);"; }
		ask "create table t(n integer primary key, b); begin; $(rows 5000) select count(*) from t;" 5000
		echo 'select hex(sha3_query("select * from t where n <= 5000"));' >sum; sed -i "s/\"/'/g" sum; cat sum >&3; read -r sum <&3
		ask "savepoint early; update t set b = randomblob(1000) where n % 2; select changes();" 2500`,
	round: `ask "$(rows 50) select count(*) from t;" $((5050 + rounds * 50)); sleep 0.05`,
	verify: `ask ".system sqlite3 db 'select count(*) from t' 2>&1 | grep -o 'database is locked'" "database is locked"
		ask "rollback to early; commit; pragma integrity_check;" ok; ask "$(cat sum)" "$sum"`,
	inspect: `[ $(sqlite3 /tmp/db 'select count(*) from t') = 5000 ]`,
}

var sqliteJournalsProgram = program{
	name: "SQLite, every journal mode", debianPackage: "sqlite3",
	load:    "Many transactions, on the root and in an emptyDir, over connections from before and after the move",
	checked: "Every commit once; writers exclude each other, also after a connection closes; `integrity_check`",
	files:   append(python(), "usr/bin/sqlite3"), source: "journals.py", port: 5000,
	adjust: func(pod *corev1.Pod) {
		Mount(pod, "data", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	},
	serve:   `exec python3 /journals.py /tmp /data`,
	prepare: prepareDialogue, round: `ask commit $((rounds * 4 + 4)); sleep 0.1`, verify: `ask check ok`,
	inspect: `set -- /tmp/*.db /data/*.db; [ $# = 12 ]; for db; do [ $(sqlite3 $db 'select count(*) from t') = $((rounds * 4)) ]; done`,
}

var postgresProgram = program{
	name: "PostgreSQL", debianPackage: "postgresql-17", load: "`pgbench`, over TLS", checked: "Every transaction once; balances agree; one session throughout",
	files: []string{"usr/lib/postgresql/17/bin/postgres", "usr/lib/postgresql/17/lib/plpgsql.so", "usr/share/postgresql/17/timezonesets",
		"usr/share/zoneinfo/Etc", "usr/lib/locale/C.utf8", "var/lib/postgresql"},
	tools: []string{"usr/lib/postgresql/17/bin/pgbench", "usr/lib/postgresql/17/bin/psql"}, port: 5432,
	serve: `mkdir -p /run/postgresql; chown postgres /run/postgresql; cd /etc/postgresql/17/main; echo 'host all all all trust' >>pg_hba.conf
		exec setpriv --reuid=postgres --regid=postgres --init-groups /usr/lib/postgresql/17/bin/postgres -c config_file=$PWD/postgresql.conf -c listen_addresses=$IP`,
	prepare: `export PGHOST=$SERVER PGUSER=postgres PATH=$PATH:/usr/lib/postgresql/17/bin
		until psql -c '' 2>out; do sleep 0.5; done; pgbench -q -i -I dtgp >out 2>&1
		coproc psql -qAt -v ON_ERROR_STOP=1; ask() { echo "$1;" >&${COPROC[1]}; read -r answer <&${COPROC[0]}; same "$answer" "$2"; }
		ask "create temporary table session as select 4711 as secret; table session" 4711`,
	round: `pgbench -n -c 2 -t 50 -M prepared >out 2>&1`,
	verify: `ask "table session" 4711; ask "select count(*) from pgbench_history" $((rounds * 100))
		ask "select count(distinct sum) from (select sum(delta) from pgbench_history union select sum(abalance) from pgbench_accounts
			union select sum(tbalance) from pgbench_tellers union select sum(bbalance) from pgbench_branches) sums" 1`,
}

var mariadbProgram = program{
	name: "MariaDB", debianPackage: "mariadb-server", load: "`mariadb-slap`", checked: "Every insert once; an open transaction commits; `CHECK TABLE`",
	files: []string{"usr/sbin/mariadbd", "usr/share/mariadb/english", "usr/share/mariadb/charsets", "var/lib/mysql"},
	tools: inBin("mariadb", "mariadb-slap"), port: 3306,
	keepRoot: "user=root",
	serve: `mkdir -p /run/mysqld; chown mysql /run/mysqld; printf '%s\n' 'create user client identified by "client";' 'grant all on *.* to client;' >/tmp/grant.sql
		exec mariadbd --user=${user:-mysql} --bind-address=$IP --skip-name-resolve --init-file=/tmp/grant.sql`,
	prepare: `coproc mariadb -h $SERVER -u client -pclient -Nn --skip-reconnect; ask() { echo "$1;" >&${COPROC[1]}; read -r answer <&${COPROC[0]}; same "${answer##*$'\t'}" "$2"; }
		ask "create database d; use d; create table t(n serial, b text); create table held(n int); begin; insert into held values (4711); select n from held" 4711`,
	round: `mariadb-slap -h $SERVER -u client -pclient --create-schema=d --no-drop -c 2 --number-of-queries=100 -q 'insert into t(b) values (uuid())' >out 2>&1
		if grep -iE "error|cannot" out; then false; fi`,
	verify: `ask "commit; select n from held" 4711; ask "select count(distinct b) from t" $((rounds * 100)); ask "check table t extended" OK`,
}
