package provision

import (
	"bytes"
	"context"
	"embed"
	"fmt"
	"io/fs"
	"net/netip"
	"path/filepath"
	"strconv"
	"strings"
	"text/template"

	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/image"
	"drover.dev/drover/hack/lab/supervisor"
)

// nodeFiles are templates of a node's configuration, each at its path below node/.
//
//go:embed all:node
var nodeFiles embed.FS

const (
	programDir       = "/usr/local/bin/"
	containerdConfig = "/etc/containerd/config.toml"
	kubeletConfig    = kubernetesDir + "kubelet.yaml"
)

// renderNodeFiles returns the content of each configuration file, by its path on the node.
func renderNodeFiles(node *cluster.Machine, lab cluster.State) (map[string][]byte, error) {
	values := struct {
		*cluster.Machine
		PauseImage   string
		CNI          cluster.CNI
		DNS          netip.Addr
		Containerd20 bool
	}{node, cluster.PauseImage, lab.CNI, cluster.DNS, strings.HasPrefix(lab.Versions.Containerd, "2.0.")}
	files := map[string][]byte{}
	err := fs.WalkDir(nodeFiles, "node", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		parsed, err := template.ParseFS(nodeFiles, name)
		if err != nil {
			return err
		}
		var content bytes.Buffer
		err = parsed.Execute(&content, values)
		files[strings.TrimPrefix(name, "node")] = content.Bytes()
		return err
	})
	return files, err
}

// startRuntime configures a node and returns when its containerd answers.
func startRuntime(ctx context.Context, lab *cluster.Lab, node *cluster.Machine) error {
	files, err := renderNodeFiles(node, lab.State)
	if err != nil {
		return err
	}
	for name, content := range files {
		if err := node.Install(ctx, name, content, 0o644); err != nil {
			return err
		}
	}
	if err := installPrograms(ctx, lab, node); err != nil {
		return err
	}
	if err := run(ctx, node, []string{cluster.Containerd}, containerdConfig); err != nil {
		return err
	}
	if node.Chassis != nil {
		return nil // systemd has waited.
	}
	return await(ctx, lab, "containerd on "+node.Name, node.LogPath(cluster.Containerd), func(ctx context.Context) error {
		_, err := node.Run(ctx, "ctr", "--connect-timeout=300ms", "version")
		return err
	})
}

// installPrograms puts in /usr/local/bin those that take the place of Debian's.
func installPrograms(ctx context.Context, lab *cluster.Lab, node *cluster.Machine) error {
	programs := map[string]string{}
	if node.Chassis == nil {
		programs["systemctl"] = filepath.Join(lab.Checkout, "bin/lab-systemctl")
	}
	if lab.Parts.Containerd != "" {
		for _, name := range cache.ContainerdPrograms {
			programs[name] = filepath.Join(lab.Parts.Containerd, "bin", name)
		}
	}
	for name, source := range programs {
		if err := installProgram(ctx, node, name, source); err != nil {
			return err
		}
	}
	return nil
}

func baseImages(lab *cluster.Lab) []image.Spec {
	pause := image.Spec{
		Name:       cluster.PauseImage,
		Entrypoint: []string{"/catatonit", "-P"},
		Programs:   map[string]string{"/catatonit": filepath.Join(lab.Parts.NodeRoot, "usr/bin/catatonit")},
	}
	// The manual's commands name this one.
	official := lab.RedisSpec()
	official.Name = "docker.io/library/redis:8"
	return []image.Spec{pause, lab.RedisSpec(), official}
}

func loadBaseImages(ctx context.Context, lab *cluster.Lab) error {
	for _, spec := range baseImages(lab) {
		// Their sources are in the cache and never change, so each is built once for a lab.
		archive := filepath.Join(cluster.StateDir, filepath.Base(spec.Name)+".tar")
		if digests, _ := image.Digests(archive); len(digests) == 0 {
			if err := image.Write(archive, spec); err != nil {
				return err
			}
		}
		if err := lab.Load(ctx, archive); err != nil {
			return err
		}
	}
	return nil
}

func startKubelet(ctx context.Context, lab *cluster.Lab, node *cluster.Machine) error {
	err := run(ctx, node, []string{cluster.Kubelet,
		"--config=" + kubeletConfig,
		"--kubeconfig=" + kubernetesDir + "kubelet.conf",
		"--node-ip=" + commaList(node.IPs),
	}, kubeletConfig)
	if err != nil {
		return err
	}
	var podRanges []netip.Prefix
	for _, family := range lab.Families() {
		podRanges = append(podRanges, family.Pods)
	}
	return run(ctx, node, []string{cluster.KubeProxy,
		"--kubeconfig=" + kubernetesDir + "kube-proxy.conf",
		"--proxy-mode=" + lab.ProxyMode,
		"--cluster-cidr=" + commaList(podRanges),
		"--conntrack-max-per-core=0", // The size of the conntrack table is a setting of the whole host.
		"--oom-score-adj=0",
	})
}

// run keeps command running as the service of that name, and restarts it if it or its configuration changed.
func run(ctx context.Context, m *cluster.Machine, command []string, configuration ...string) error {
	sum, err := revision(ctx, m, configuration...)
	if err != nil {
		return err
	}
	return m.Services.Apply(supervisor.Spec{Name: command[0], Command: command, Revision: sum})
}

// revision sums up those of the files that exist on a machine.
func revision(ctx context.Context, m *cluster.Machine, files ...string) (string, error) {
	sum, err := m.Checksum(ctx, files...)
	return strconv.FormatUint(sum, 16), err
}

func commaList[T fmt.Stringer](values []T) string {
	return strings.Join(texts(values), ",")
}

func texts[T fmt.Stringer](values []T) []string {
	var all []string
	for _, value := range values {
		all = append(all, value.String())
	}
	return all
}
