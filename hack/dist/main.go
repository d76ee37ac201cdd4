// Command dist builds and packs a release. Run it with `make dist`.
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"drover.dev/drover/hack/dist/pack"
	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/internal/version"
)

func main() {
	log.SetFlags(log.Ltime)
	release := pack.Release{Checkout: ".", Out: "dist", Version: version.Version}
	flag.StringVar(&release.Registry, "registry", pack.DefaultRegistry, "what the images' names begin with")
	flag.Parse()
	if err := run(context.Background(), release, flag.Args()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, release pack.Release, architectures []string) error {
	if len(architectures) == 0 {
		return errors.New("usage: dist [-registry NAME] ARCHITECTURE...; the programs are in bin/ARCHITECTURE")
	}
	if err := errors.Join(os.RemoveAll(release.Out), os.Mkdir(release.Out, 0o755)); err != nil {
		return err
	}
	const licences = "bin/licences"
	if err := collectLicences(ctx, licences); err != nil {
		return err
	}
	var builds []pack.Build
	for _, architecture := range architectures {
		criu, err := cache.CRIURoot(ctx, architecture)
		if err != nil {
			return err
		}
		log.Print("packing for ", architecture)
		build := pack.Build{Architecture: architecture, Programs: filepath.Join("bin", architecture), CRIU: criu, Licences: licences}
		if err := errors.Join(release.WriteTarball(build), release.WriteDebian(ctx, build), release.WritePlugin(build)); err != nil {
			return err
		}
		builds = append(builds, build)
	}
	err := errors.Join(release.WriteControllerImage(builds...), release.WriteInstallerImage(builds...),
		release.WriteChart(), release.WriteManifest(), os.CopyFS(release.Out, os.DirFS("deploy/monitoring")))
	if err != nil {
		return err
	}
	return writeChecksums(release.Out)
}

// collectLicences copies the licences and notices of the modules that the programs link.
func collectLicences(ctx context.Context, dir string) error {
	list := exec.CommandContext(ctx, "go", "list", "-deps", "-f={{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}", "./cmd/...")
	list.Stderr = os.Stderr
	modules, err := list.Output()
	if err := errors.Join(err, os.RemoveAll(dir)); err != nil {
		return err
	}
	for line := range strings.Lines(string(modules)) {
		module, source, _ := strings.Cut(strings.TrimSpace(line), " ")
		entries, _ := os.ReadDir(source) // The standard library's packages have empty lines.
		for _, entry := range entries {
			name := strings.ToUpper(entry.Name())
			if entry.IsDir() || !strings.HasPrefix(name, "LICEN") && !strings.HasPrefix(name, "NOTICE") && !strings.HasPrefix(name, "COPYING") {
				continue
			}
			text, err := os.ReadFile(filepath.Join(source, entry.Name()))
			if err := errors.Join(err, os.MkdirAll(filepath.Join(dir, module), 0o755)); err != nil {
				return err
			}
			if err := os.WriteFile(filepath.Join(dir, module, entry.Name()), text, 0o644); err != nil {
				return err
			}
		}
	}
	return nil
}

func writeChecksums(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	var sums []byte
	for _, entry := range entries {
		content, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		if err != nil {
			return err
		}
		sums = fmt.Appendf(sums, "%x  %s\n", sha256.Sum256(content), entry.Name())
	}
	return os.WriteFile(filepath.Join(dir, "SHA256SUMS"), sums, 0o644)
}
