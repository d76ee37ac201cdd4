package cache

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

const (
	helmVersion        = "4.2.0"
	deschedulerVersion = "0.36.0"
)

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
		return fromCondaForge(ctx, dir, "kubernetes-helm=="+helmVersion)
	})
	return filepath.Join(dir, "bin/helm"), err
}

// coreDNS takes conda-forge's build if micromamba is there to fetch it, and otherwise compiles a later release.
func coreDNS(ctx context.Context) (string, error) {
	const release, module = "coredns==1.8.4", "github.com/coredns/coredns@v1.14.7"
	dir, err := cached("coredns", []string{release}, func(dir string) error {
		if _, err := exec.LookPath("micromamba"); err != nil {
			return goInstall(ctx, filepath.Join(dir, "bin"), module, "CGO_ENABLED=0")
		}
		return fromCondaForge(ctx, dir, release)
	})
	return filepath.Join(dir, "bin/coredns"), err
}

func kubeRouter(ctx context.Context) (string, error) {
	const version = "2.1.0"
	dir, err := cached("kube-router", []string{version}, func(dir string) error {
		return compile(ctx, dir, "github.com/cloudnativelabs/kube-router/v2", version, []string{"kube-router"}, "-ldflags=-s -w")
	})
	return filepath.Join(dir, "bin/kube-router"), err
}

// goInstall builds the program at the root of a module into dir.
func goInstall(ctx context.Context, dir, release string, env ...string) error {
	install := command(ctx, "go", "install", "-ldflags=-s -w", release)
	install.Env = slices.Concat(os.Environ(), env, []string{"GOBIN=" + dir})
	return install.Run()
}

func fromCondaForge(ctx context.Context, dir string, packages ...string) error {
	return command(ctx, "micromamba", append([]string{"create", "--quiet", "--yes", "--prefix", dir, "--override-channels", "--channel", "conda-forge"}, packages...)...).Run()
}

// SeaweedFS returns the program weed, an S3 server. It needs micromamba.
func SeaweedFS(ctx context.Context) (string, error) {
	const release = "seaweedfs==4.18"
	dir, err := cached("seaweedfs", []string{release}, func(dir string) error { return fromCondaForge(ctx, dir, release) })
	return filepath.Join(dir, "bin/weed"), err
}

// Descheduler returns that program, which takes minutes to compile.
func Descheduler(ctx context.Context) (string, error) {
	dir, err := cached("descheduler", []string{deschedulerVersion}, func(dir string) error {
		// It requires a release of kube-openapi that does not exist, and replaces it so.
		const module = "module tools\nreplace k8s.io/kube-openapi => k8s.io/kube-openapi v0.0.0-20260512234627-ef417d054102\n"
		if err := errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(filepath.Join(dir, "go.mod"), []byte(module), 0o644)); err != nil {
			return err
		}
		return compile(ctx, dir, "sigs.k8s.io/descheduler", deschedulerVersion, []string{"descheduler"}, "-ldflags=-s -w")
	})
	return filepath.Join(dir, "bin/descheduler"), err
}

// compile builds programs from a module's cmd folder into dir/bin. `go install` would refuse a module that excludes others.
// A go.mod in dir is kept.
func compile(ctx context.Context, dir, module, version string, programs []string, flags ...string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	build := slices.Concat([]string{"build", "-mod=mod", "-o", "bin/"}, flags)
	for _, program := range programs {
		build = append(build, module+"/cmd/"+program)
	}
	steps := [][]string{{"mod", "init", "tools"}, {"get", module + "@v" + version}, build}
	if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
		steps = steps[1:]
	}
	for _, args := range steps {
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
