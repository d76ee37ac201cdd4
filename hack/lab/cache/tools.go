package cache

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

const helmVersion = "4.2.0"

// ContainerdPrograms are in the bin folder of Parts.Containerd.
var ContainerdPrograms = []string{"containerd", "containerd-shim-runc-v2", "ctr"}

func containerd(ctx context.Context, version string) (string, error) {
	const module = "github.com/containerd/containerd/v2"
	return cached("containerd", append([]string{version}, ContainerdPrograms...), func(dir string) error {
		return compile(ctx, dir, module, version, ContainerdPrograms, "-tags=no_btrfs", "-ldflags=-s -w -X "+module+"/version.Version=v"+version)
	})
}

// Helm returns the helm program: conda-forge's if micromamba is there to fetch it, and otherwise the same release compiled.
func Helm(ctx context.Context) (string, error) {
	dir, err := cached("helm", []string{helmVersion}, func(dir string) error {
		if _, err := exec.LookPath("micromamba"); err != nil {
			const module = "helm.sh/helm/v4"
			return compile(ctx, dir, module, helmVersion, []string{"helm"}, "-ldflags=-s -w -X "+module+"/internal/version.version=v"+helmVersion)
		}
		return command(ctx, "micromamba", "create", "--quiet", "--yes", "--prefix", dir,
			"--override-channels", "--channel", "conda-forge", "kubernetes-helm=="+helmVersion).Run()
	})
	return filepath.Join(dir, "bin/helm"), err
}

// compile builds programs from a module's cmd folder into dir/bin. `go install` would refuse a module that excludes others.
func compile(ctx context.Context, dir, module, version string, programs []string, flags ...string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	build := slices.Concat([]string{"build", "-mod=mod", "-o", "bin/"}, flags)
	for _, program := range programs {
		build = append(build, module+"/cmd/"+program)
	}
	for _, args := range [][]string{{"mod", "init", "tools"}, {"get", module + "@v" + version}, build} {
		if _, err := goIn(ctx, dir)(args...); err != nil {
			return err
		}
	}
	return nil
}

// CRIURoot returns Debian's CRIU for an architecture, unpacked with the packages that it needs and their licences.
// The file "packages" there lists their versions and sources.
func CRIURoot(ctx context.Context, architecture string) (string, error) {
	keyring, err := debianKeyring(ctx)
	if err != nil {
		return "", err
	}
	return debian(ctx, "criu-"+architecture, keyring, []string{
		"--variant=extract",
		"--architectures=" + architecture,
		"--include=criu,base-files",
		"--skip=check/qemu", // Nothing in it is run.
		`--extract-hook=for deb in "$1"/var/cache/apt/archives/*.deb; do ` +
			`dpkg-deb --show --showformat='${Package} ${Version} (source: ${source:Package} ${source:Version})\n' "$deb"; done >"$1"/packages`,
		"forky",
	})
}

// Promtool returns a Debian tree with /usr/bin/promtool.
func Promtool(ctx context.Context) (string, error) {
	keyring, err := debianKeyring(ctx)
	if err != nil {
		return "", err
	}
	return debian(ctx, "promtool-root", keyring, []string{"--variant=extract", "--include=base-files,promtool", dropManuals, "trixie"})
}
