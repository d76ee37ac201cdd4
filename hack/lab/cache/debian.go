package cache

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

// Each recipe is the arguments of mmdebstrap up to the suite.
var (
	// Forky is the first Debian with CRIU 4.2.
	nodeRecipe = []string{
		"--variant=apt",
		"--include=criu,runc,containerd,containernetworking-plugins,podman,catatonit,etcd-server," +
			"iproute2,iptables,ipset,nftables,conntrack,procps,mount,e2fsprogs,busybox-static",
		"--dpkgopt=path-exclude=/usr/share/doc/*",
		"--dpkgopt=path-exclude=/usr/share/locale/*",
		"--dpkgopt=path-exclude=/usr/share/man/*",
		"forky",
	}
	redisRecipe = []string{
		"--variant=extract",
		"--include=base-files,dash,coreutils,grep,sed,redis-server,redis-tools",
		`--extract-hook=rm -rf "$1"/usr/share/doc "$1"/usr/share/locale "$1"/usr/share/man`,
		"trixie",
	}
	keyringRecipe = []string{"--variant=extract", "--include=debian-archive-keyring", "bookworm"}
)

const keyringPath = "/usr/share/keyrings/debian-archive-keyring.gpg"

// debianKeyring returns a keyring that knows the newer suites. The host's may be too old for them,
// but can vouch for bookworm, whose updates carry the later keys.
func debianKeyring(ctx context.Context) (string, error) {
	dir, err := debian(ctx, "keyring", keyringPath, keyringRecipe)
	if err != nil {
		return "", fmt.Errorf("%w (if apt lacked a public key, install a debian-archive-keyring of 2023 or later)", err)
	}
	return filepath.Join(dir, keyringPath), nil
}

func debian(ctx context.Context, name, keyring string, recipe []string) (string, error) {
	return cached(name, recipe, func(dir string) error {
		if _, err := os.Stat(keyring); err != nil {
			return fmt.Errorf("the lab needs the package debian-archive-keyring: %w", err)
		}
		if _, err := exec.LookPath("mmdebstrap"); err != nil {
			return fmt.Errorf("the lab needs the package mmdebstrap: %w", err)
		}
		options := []string{
			"--mode=root",
			"--format=directory",
			"--keyring=" + keyring,
			// mmdebstrap may tie its sources to the host's keyring, which would override ours.
			`--setup-hook=sed -i 's/ \[signed-by=[^]]*\]//' "$1"/etc/apt/sources.list`,
			// A caching mirror may serve a Release file that is past its date. Signatures are still checked.
			`--aptopt=Acquire::Check-Valid-Until "false"`,
		}
		return command(ctx, "mmdebstrap", slices.Concat(options, recipe, []string{dir})...).Run()
	})
}

// NginxRoot returns a Debian tree with nginx, a shell and coreutils. Only tests need it, so Fetch leaves it out.
func NginxRoot(ctx context.Context) (string, error) {
	keyring, err := debianKeyring(ctx)
	if err != nil {
		return "", err
	}
	return debian(ctx, "nginx-root", keyring, []string{
		"--variant=extract",
		"--include=base-files,dash,coreutils,nginx",
		`--extract-hook=rm -rf "$1"/usr/share/doc "$1"/usr/share/locale "$1"/usr/share/man`,
		"trixie",
	})
}
