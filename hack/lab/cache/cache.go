// Package cache fetches what the lab is made of, once, into the user's cache folder.
package cache

import (
	"cmp"
	"context"
	_ "crypto/sha256" // For go-digest.
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"time"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"
)

// Parts are the folders that a lab is made from. They must not be changed.
type Parts struct {
	// NodeRoot is a Debian root with the container runtimes, CRIU and etcd.
	NodeRoot string
	// RedisRoot is a Debian tree with Redis, a shell and coreutils.
	RedisRoot string
	// Kubernetes has the Kubernetes programs in bin.
	Kubernetes string
	// CoreDNS and KubeRouter are those programs.
	CoreDNS, KubeRouter string
	// Containerd, if set, has programs in bin that take the place of Debian's.
	Containerd string `json:",omitempty"`
}

// Versions are releases, as MAJOR.MINOR.PATCH. Empty ones mean DefaultKubernetes and Debian's containerd.
type Versions struct {
	Kubernetes, Containerd string
}

// Fetch returns the default parts, and first builds those that are not cached. Callers must not overlap.
func Fetch(ctx context.Context) (Parts, error) { return Versions{}.Fetch(ctx) }

// Fetch is the function Fetch, for these versions.
func (v Versions) Fetch(ctx context.Context) (Parts, error) {
	var parts Parts
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() (err error) {
		if parts.Kubernetes, err = kubernetes(ctx, cmp.Or(v.Kubernetes, DefaultKubernetes)); err == nil && v.Containerd != "" {
			parts.Containerd, err = containerd(ctx, v.Containerd)
		}
		return err
	})
	group.Go(func() (err error) {
		if parts.CoreDNS, err = coreDNS(ctx); err == nil {
			parts.KubeRouter, err = kubeRouter(ctx)
		}
		return err
	})
	group.Go(func() error {
		keyring, err := debianKeyring(ctx)
		if err != nil {
			return err
		}
		group.Go(func() (err error) {
			parts.RedisRoot, err = debian(ctx, "redis-root", keyring, redisRecipe)
			return err
		})
		parts.NodeRoot, err = debian(ctx, "node-root", keyring, nodeRecipe)
		return err
	})
	err := group.Wait()
	return parts, err
}

// cached returns the folder for a recipe. If there is none, build fills a new one, which takes the
// final name only when complete.
func cached(name string, recipe []string, build func(dir string) error) (string, error) {
	home, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	key := digest.FromString(fmt.Sprintf("%s %q", runtime.GOARCH, recipe)).Encoded()[:12]
	dir := filepath.Join(home, "drover-lab", name+"-"+key)
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	partial := dir + ".partial"
	if err := os.RemoveAll(partial); err != nil {
		return "", err
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return "", err
	}
	log.Printf("%s: fetching into %s", name, dir)
	start := time.Now()
	if err := build(partial); err != nil {
		return "", fmt.Errorf("fetch %s: %w", name, err)
	}
	log.Printf("%s: done in %v", name, time.Since(start).Round(time.Second))
	return dir, os.Rename(partial, dir)
}

// command returns a command whose progress goes to the user, and whose mounts cannot reach the host.
func command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	// Behind a pipe, commands that run together print lines and do not fight over one progress bar.
	cmd.Stderr = struct{ io.Writer }{os.Stderr}
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.WaitDelay = 10 * time.Second
	return cmd
}
