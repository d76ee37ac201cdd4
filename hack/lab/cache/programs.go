package cache

import "context"

// ProgramsRoot returns a Debian 13 system in which the programs of `make test-programs` and their clients are
// installed: with their users, default configuration and empty databases. Fetch leaves it out, as it takes minutes.
func ProgramsRoot(ctx context.Context) (string, error) {
	keyring, err := debianKeyring(ctx)
	if err != nil {
		return "", err
	}
	return debian(ctx, "programs-root", keyring, []string{
		"--variant=essential",
		"--include=redis-server,redis-tools,memcached,libmemcached-tools,nginx,haproxy,apache2-utils,curl,netcat-openbsd," +
			"etcd-server,etcd-client,prometheus,promtool,mosquitto,mosquitto-clients,default-jdk-headless,nodejs," +
			"gunicorn,sqlite3,postgresql,mariadb-server,rabbitmq-server,amqp-tools," +
			"python3-ipykernel,jupyter-server,python3-jupyter-client,python3-psutil,supervisor,caddy,nats-server,lighttpd,tmux,puma," +
			"valkey-server,rsync,beanstalkd,openssh-server,php-cli,git,xz-utils,openssl,erlang-base",
		"--dpkgopt=force-unsafe-io",
		"--dpkgopt=path-exclude=/usr/share/doc/*",
		"--dpkgopt=path-exclude=/usr/share/locale/*",
		"--dpkgopt=path-exclude=/usr/share/man/*",
		// The JRE cannot be installed without this folder.
		`--setup-hook=mkdir -p "$1"/usr/share/man/man1`,
		"trixie",
	})
}
