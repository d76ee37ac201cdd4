package provision

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/hack/dist/pack"
	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/guest"
	"drover.dev/drover/internal/version"
)

// packCheckout packs what the lab needs of a release from the checkout's bin and deploy folders, unless it has
// done so since they last changed. It returns the artifacts' folder.
func packCheckout(ctx context.Context, lab *cluster.Lab) (string, error) {
	bin := filepath.Join(lab.Checkout, "bin")
	release := pack.Release{Checkout: lab.Checkout, Out: filepath.Join(bin, "packed"), Version: version.Version, Registry: pack.DefaultRegistry, Fast: true}
	criu, err := cache.CRIURoot(ctx, runtime.GOARCH)
	if err != nil {
		return "", err
	}
	var inputs []string
	for _, name := range []string{"drover-agent", "containerd-shim-drover-v2", "drover-helper", "drover-tar", "drover-controller", "lab"} {
		if _, err := os.Stat(filepath.Join(bin, name)); err != nil {
			return "", fmt.Errorf("%w (run `make build`, or `lab up --no-drover` for a bare cluster)", err)
		}
		inputs = append(inputs, filepath.Join(bin, name))
	}
	err = filepath.WalkDir(filepath.Join(lab.Checkout, "deploy"), func(file string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			inputs = append(inputs, file)
		}
		return err
	})
	sum, sumErr := guest.Checksum(inputs...)
	if err := errors.Join(err, sumErr); err != nil {
		return "", err
	}
	stamp := filepath.Join(release.Out, fmt.Sprintf("from-%x-%t", sum, lab.VM != nil))
	if _, err := os.Stat(stamp); err == nil {
		return release.Out, nil
	}
	if err := errors.Join(os.RemoveAll(release.Out), os.Mkdir(release.Out, 0o755)); err != nil {
		return "", err
	}
	build := pack.Build{Architecture: runtime.GOARCH, Programs: bin, CRIU: criu}
	var group errgroup.Group
	group.Go(func() error { return errors.Join(release.WriteControllerImage(build), release.WriteChart()) })
	group.Go(func() error {
		if lab.VM != nil {
			return release.WriteDebian(ctx, build)
		}
		return release.WriteTarball(build)
	})
	if err := group.Wait(); err != nil {
		return "", err
	}
	return release.Out, os.WriteFile(stamp, nil, 0o644)
}
