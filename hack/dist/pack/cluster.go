package pack

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// manifestDirs are the one source of the chart's objects and of install.yaml's.
var manifestDirs = []string{"deploy/kubernetes", "deploy/installer"}

// WriteChart writes the Helm chart.
func (r Release) WriteChart() error {
	t := r.newTree()
	defer t.remove()
	t.copyAll("drover", r.source("deploy/chart"), "${VERSION}", r.SemVer(), "registry: "+DefaultRegistry, "registry: "+r.Registry)
	t.copy("drover/LICENSE", r.source("LICENSE"))
	for _, dir := range manifestDirs {
		t.copyAll("drover/manifests/"+filepath.Base(dir), r.source(dir))
	}
	return t.archive(r.out(Chart), false)
}

// WriteManifest writes what the chart installs by default, as one file.
func (r Release) WriteManifest() error {
	all := "# Drover " + r.SemVer() + ". Install it with: kubectl apply --server-side -f " + Manifest + "\n"
	for _, dir := range manifestDirs {
		err := filepath.WalkDir(r.source(dir), func(file string, _ fs.DirEntry, err error) error {
			if err != nil || filepath.Ext(file) != ".yaml" {
				return err
			}
			text, err := os.ReadFile(file)
			all += "---\n" + strings.TrimSpace(strings.TrimPrefix(string(text), "---\n")) + "\n"
			return err
		})
		if err != nil {
			return err
		}
	}
	for _, name := range []string{"drover-controller", "drover-installer"} {
		all = strings.ReplaceAll(all, DefaultRegistry+"/"+name+":latest", r.ImageName(name))
	}
	return os.WriteFile(r.out(Manifest), []byte(all), 0o644)
}
