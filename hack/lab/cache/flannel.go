package cache

import (
	"context"
	"path/filepath"
)

const flannelRelease = "github.com/flannel-io/flannel@v0.27.4"

// Flannel returns flannel's daemon, compiled from its Go module. One of its backends is in C.
func Flannel(ctx context.Context) (string, error) {
	dir, err := cached("flannel", []string{flannelRelease}, func(dir string) error {
		return goInstall(ctx, dir, flannelRelease, "CGO_ENABLED=1")
	})
	return filepath.Join(dir, "flannel"), err
}
