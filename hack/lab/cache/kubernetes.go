package cache

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	// DefaultKubernetes is the newest release that conda-forge has.
	DefaultKubernetes = "1.34.3"
	kubernetesModule  = "k8s.io/kubernetes"
)

var kubernetesPrograms = []string{
	"kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy", "kubectl",
}

// kubernetes takes conda-forge's build of the default release if micromamba is there to fetch it, and otherwise compiles.
func kubernetes(ctx context.Context, kubernetesVersion string) (string, error) {
	return cached("kubernetes", append([]string{kubernetesVersion}, kubernetesPrograms...), func(dir string) error {
		if _, err := exec.LookPath("micromamba"); err != nil || kubernetesVersion != DefaultKubernetes {
			return compileKubernetes(ctx, dir, kubernetesVersion)
		}
		return fromCondaForge(ctx, dir, "kubernetes-server=="+kubernetesVersion, "kubernetes-node=="+kubernetesVersion, "kubernetes-client=="+kubernetesVersion)
	})
}

// goIn returns a function that runs the go command in dir, for static programs, and returns its output.
func goIn(ctx context.Context, dir string) func(args ...string) ([]byte, error) {
	return func(args ...string) ([]byte, error) {
		cmd := command(ctx, "go", args...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "CGO_ENABLED=0", "GOWORK=off")
		output, err := cmd.Output()
		if err != nil {
			return nil, fmt.Errorf("go %s: %w", strings.Join(args, " "), err)
		}
		return output, nil
	}
}

func compileKubernetes(ctx context.Context, dir, kubernetesVersion string) error {
	log.Printf("kubernetes: compiling, which takes several minutes (with micromamba installed, %s is a download)", DefaultKubernetes)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	goTool := goIn(ctx, dir)
	upstreamPath, err := goTool("list", "-m", "-f={{.GoMod}}", kubernetesModule+"@v"+kubernetesVersion)
	if err != nil {
		return err
	}
	upstream, err := goTool("mod", "edit", "-json", strings.TrimSpace(string(upstreamPath)))
	if err != nil {
		return err
	}
	module, err := buildModule(upstream, kubernetesVersion)
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, "go.mod"), []byte(module), 0o644); err != nil {
		return err
	}
	const stamp = "-X k8s.io/component-base/version."
	ldflags := "-ldflags=-s -w " + stamp + "gitMajor=1 " + stamp + "gitMinor=" + strings.Split(kubernetesVersion, ".")[1] + " " +
		stamp + "gitVersion=v" + kubernetesVersion
	for i, program := range kubernetesPrograms {
		log.Printf("kubernetes: compiling %s (%d of %d)", program, i+1, len(kubernetesPrograms))
		if _, err := goTool("build", "-mod=mod", ldflags, "-o", "bin/", kubernetesModule+"/cmd/"+program); err != nil {
			return err
		}
	}
	return nil
}

// buildModule returns a go.mod from which Kubernetes builds, given its own as JSON. That one points
// its staging modules at folders which the published module lacks, so each gets its published twin.
func buildModule(upstreamJSON []byte, kubernetesVersion string) (string, error) {
	var upstream struct {
		Go      string
		Replace []struct{ Old struct{ Path string } }
	}
	if err := json.Unmarshal(upstreamJSON, &upstream); err != nil {
		return "", fmt.Errorf("read the go.mod of Kubernetes: %w", err)
	}
	var module strings.Builder
	fmt.Fprintf(&module, "module kubernetes\ngo %s\nrequire %s v%s\n", upstream.Go, kubernetesModule, kubernetesVersion)
	for _, staging := range upstream.Replace {
		fmt.Fprintf(&module, "replace %s => %[1]s v0.%s\n", staging.Old.Path, strings.TrimPrefix(kubernetesVersion, "1."))
	}
	return module.String(), nil
}
