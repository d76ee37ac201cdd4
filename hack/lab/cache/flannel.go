package cache

import (
	"context"
	"os"
	"path/filepath"
)

const flannelRelease = "github.com/flannel-io/flannel@v0.27.4"

// Flannel returns flannel's daemon, compiled from its Go module. One of its backends is in C.
func Flannel(ctx context.Context) (string, error) {
	dir, err := cached("flannel", []string{flannelRelease}, func(dir string) error {
		install := command(ctx, "go", "install", "-ldflags=-s -w", flannelRelease)
		install.Env = append(os.Environ(), "CGO_ENABLED=1", "GOBIN="+dir)
		return install.Run()
	})
	return filepath.Join(dir, "flannel"), err
}
