package held

import (
	"cmp"
	"encoding/json"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/opencontainers/runtime-spec/specs-go"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/files"
)

// origin says where the target's files of a mount come from.
type origin int

const (
	// fromCRIU is /proc, /dev and the like.
	fromCRIU origin = iota
	// fromTree is carried by package files.
	fromTree
	// fromVolume is a ConfigMap, Secret, downward API or projected volume. The
	// kubelet updates one by replacing all its files.
	fromVolume
	// fromSandbox is a file that the node rewrites in place, such as /etc/hosts.
	fromSandbox
	// fromTerminationLog travels in the notes.
	fromTerminationLog
	// fromElsewhere is any other volume, such as one that nodes share.
	fromElsewhere
)

// dataLink is the link in a kubelet's volume to the folder with its present files.
const dataLink = "..data"

var (
	kubeletVolume        = regexp.MustCompile(`/pods/[^/]+/volumes/kubernetes\.io~(configmap|secret|downward-api|projected)/[^/]+$`)
	csiVolume            = regexp.MustCompile(`/pods/[^/]+/volumes/kubernetes\.io~csi/[^/]+/mount$`)
	subPathSource        = regexp.MustCompile(`^(.*/pods/[^/]+)/volume-subpaths/([^/]+)/[^/]+/\d+$`)
	terminationLogSource = regexp.MustCompile(`/pods/[^/]+/containers/[^/]+/[^/]+$`)
	sandboxSource        = regexp.MustCompile(`/pods/[^/]+/` + hostsFile + `$|/sandboxes/[^/]+/(hostname|resolv\.conf)$`)
)

// mount is one mount of a container's spec, or its root.
type mount struct {
	point, source string
	origin        origin
	isSubPath     bool
	// tree and treeRoot are the name and folder of the tree that carries it.
	tree, treeRoot string
}

// relative turns a path of the container at or beneath m into one beneath its source.
func (m mount) relative(inside string) string {
	return cmp.Or(strings.TrimPrefix(strings.TrimPrefix(inside, m.point), "/"), ".")
}

// layout is a container's mounts, in the order in which they were made.
type layout []mount

func readLayout(b bundle.Bundle, spec *specs.Spec, trees map[string]files.Tree) (layout, error) {
	rootfs, err := filepath.EvalSymlinks(b.Rootfs())
	if err != nil {
		return nil, err
	}
	l := layout{classify("/", rootfs, trees)}
	for _, m := range spec.Mounts {
		// This is how runc names a mount to CRIU.
		resolved, err := securejoin.SecureJoin(rootfs, m.Destination)
		if err != nil {
			return nil, err
		}
		point := path.Join("/", strings.TrimPrefix(resolved, rootfs))
		if m.Type == "bind" || slices.Contains(m.Options, "bind") || slices.Contains(m.Options, "rbind") {
			l = append(l, classify(point, m.Source, trees))
		} else {
			l = append(l, mount{point: point})
		}
	}
	return l, nil
}

func classify(point, source string, trees map[string]files.Tree) mount {
	m := mount{point: point, source: source, origin: fromElsewhere}
	volume := source
	if parts := subPathSource.FindStringSubmatch(source); parts != nil {
		m.isSubPath, volume = true, findVolume(parts[1], parts[2])
	}
	for name, tree := range trees {
		if sameFile(tree.Root, volume) {
			m.origin, m.tree, m.treeRoot = fromTree, name, tree.Root
			return m
		}
	}
	if _, err := os.Readlink(filepath.Join(volume, dataLink)); err == nil && isWrittenByNode(volume) {
		m.origin = fromVolume
	} else if terminationLogSource.MatchString(source) {
		m.origin = fromTerminationLog
	} else if sandboxSource.MatchString(source) {
		m.origin = fromSandbox
	}
	return m
}

// isWrittenByNode reports whether the kubelet or an inline CSI driver fills a volume for this pod alone. Its content
// cannot tell: a claim may hold a copy of a ConfigMap, links and all.
func isWrittenByNode(volume string) bool {
	if !csiVolume.MatchString(volume) {
		return kubeletVolume.MatchString(volume)
	}
	var notes struct {
		Mode string `json:"volumeLifecycleMode"`
	}
	data, err := os.ReadFile(filepath.Join(filepath.Dir(volume), "vol_data.json"))
	return err == nil && json.Unmarshal(data, &notes) == nil && notes.Mode == "Ephemeral"
}

// findVolume returns the folder of a pod's volume, whatever its plugin.
func findVolume(podDir, name string) string {
	plugins, _ := os.ReadDir(filepath.Join(podDir, "volumes"))
	for _, plugin := range plugins {
		dir := filepath.Join(podDir, "volumes", plugin.Name(), name)
		if _, err := os.Lstat(dir); err == nil {
			return dir
		}
	}
	return podDir
}

func sameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}

// at returns the mount that shows an absolute path of the container.
func (l layout) at(inside string) mount {
	for _, m := range slices.Backward(l[1:]) {
		if rest, ok := strings.CutPrefix(inside, m.point); ok && (rest == "" || rest[0] == '/') {
			return m
		}
	}
	return l[0]
}
