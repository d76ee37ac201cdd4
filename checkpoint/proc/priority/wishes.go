package priority

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"drover.dev/drover/checkpoint/proc/freezer"
)

// advantage is the weight of a pause's work, in that of all the node's pods together. Those keep a fifth of what is contested.
const advantage = 4

// lowestWeight is valid on both versions.
const lowestWeight = 2

// Control is a cgroup's file, of which only the first word is read and written.
type Control string

func (c Control) read() (string, error) {
	content, err := os.ReadFile(string(c))
	first, _, _ := strings.Cut(strings.TrimSpace(string(content)), " ")
	return first, err
}

func (c Control) write(value string) error {
	file, err := os.OpenFile(string(c), os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}

// Wish is the least weight that a control should have, or the word that lifts its limit.
type Wish struct {
	Control Control
	Value   string
}

func (w Wish) metBy(present string) bool {
	least, _ := strconv.Atoi(w.Value)
	weight, _ := strconv.Atoi(present)
	return present == w.Value || least > 0 && weight > least
}

// Hierarchy is the CPU controller's.
type Hierarchy struct {
	root, weightFile, limitFile, noLimit string
	highestWeight                        int
}

// OfNode returns this node's.
func OfNode() Hierarchy { return hierarchyAt(freezer.FolderAt("/", "cpu"), freezer.Unified()) }

func hierarchyAt(root string, unified bool) Hierarchy {
	if unified {
		return Hierarchy{root, "cpu.weight", "cpu.max", "max", 10_000}
	}
	return Hierarchy{root, "cpu.shares", "cpu.cfs_quota_us", "-1", 1 << 18}
}

// Wishes returns what the folders of a pod's containers need, and those of the services that work on them.
func (h Hierarchy) Wishes(containers, services []string) (ofPod, ofServices []Wish, err error) {
	if len(containers) == 0 {
		return nil, nil, nil
	}
	pod := filepath.Dir(containers[0])
	allPods, weight, err := h.allPods(pod)
	if err != nil {
		return nil, nil, err
	}
	weight = min(advantage*weight, h.highestWeight)

	ofPod = h.weights(pod, allPods, weight)
	for _, folder := range append([]string{pod}, containers...) {
		ofPod = append(ofPod, Wish{Control(filepath.Join(folder, h.limitFile)), h.noLimit})
	}
	for _, folder := range services {
		ofServices = append(ofServices, h.weights(folder, h.root, weight)...)
	}
	return ofPod, ofServices, nil
}

// Modest returns the weight with which a service leaves the node's pods four fifths of what is contested. That holds only for one
// beside their cgroup: any other gets the whole share of its slice. container is the folder of any pod's.
func (h Hierarchy) Modest(service, container string) (Wish, error) {
	_, weight, err := h.allPods(container)
	return Wish{Control(filepath.Join(service, h.weightFile)), strconv.Itoa(max(weight/advantage, lowestWeight))}, err
}

// allPods returns the kubelet's cgroup above a folder.
func (h Hierarchy) allPods(below string) (folder string, weight int, err error) {
	for folder = below; !strings.HasSuffix(strings.TrimSuffix(folder, ".slice"), "kubepods"); {
		if folder = filepath.Dir(folder); len(folder) <= len(h.root) {
			return "", 0, fmt.Errorf("the cgroup %s is not among the kubelet's", below)
		}
	}
	text, readErr := Control(filepath.Join(folder, h.weightFile)).read()
	weight, err = strconv.Atoi(text)
	return folder, weight, errors.Join(readErr, err)
}

// weights are for a folder and its parents below top.
func (h Hierarchy) weights(folder, top string, weight int) (wishes []Wish) {
	for ; len(folder) > len(top); folder = filepath.Dir(folder) {
		wishes = append(wishes, Wish{Control(filepath.Join(folder, h.weightFile)), strconv.Itoa(weight)})
	}
	return wishes
}
