package containerdconf

import (
	"cmp"
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"drover.dev/drover/api/v1alpha1"
)

const (
	oldTable = "plugins.'io.containerd.grpc.v1.cri'"
	newTable = "plugins.'io.containerd.cri.v1.runtime'"

	stockName = "runc"
	stockType = "io.containerd.runc.v2"

	optionsKey     = "options"
	annotationsKey = "pod_annotations"
	binaryOption   = "BinaryName"
)

var (
	// inheritedKeys are the settings of a runtime that shape its pods. The others choose the shim, and how containerd drives it.
	inheritedKeys = []string{
		optionsKey, annotationsKey, "container_annotations", "base_runtime_spec", "cgroup_writable", "cni_conf_dir", "cni_max_conf_num",
		"privileged_without_host_devices", "privileged_without_host_devices_all_devices_allowed",
	}
	// ownOptions are those that Drover's shim chooses for each container.
	ownOptions = []string{"SystemdCgroup", "CriuImagePath", "CriuWorkPath"}

	versionLine     = regexp.MustCompile(`(?m)^version = \d+\n`)
	annotationsLine = regexp.MustCompile(`(?m)^(#.*\n)*` + annotationsKey + ` = .*\n`)
)

// adapt returns dropIn in the configuration's version, with what its runtime inherits.
func (c Config) adapt(dropIn string) (string, error) {
	if inherited := c.inherited(); len(inherited) > 0 {
		var own header
		if err := toml.Unmarshal([]byte(dropIn), &own); err != nil {
			return "", fmt.Errorf("read %s: %w", dropInName, err)
		}
		if theirs, passesSome := inherited[annotationsKey].([]any); passesSome {
			ours, _ := own.Plugins.New.Containerd.ByName[v1alpha1.RuntimeClass][annotationsKey].([]any)
			inherited[annotationsKey], dropIn = slices.Concat(ours, theirs), annotationsLine.ReplaceAllString(dropIn, "")
		}
		var lines strings.Builder
		if err := toml.NewEncoder(&lines).SetTablesInline(true).Encode(inherited); err != nil {
			return "", err
		}
		dropIn += "# As the node's usual runtime has them.\n" + lines.String()
	}
	version := c.version
	if version < 2 {
		version = newVersion
	} else if version == 2 && !c.newTables {
		dropIn = strings.ReplaceAll(dropIn, newTable, oldTable)
	}
	return versionLine.ReplaceAllString(dropIn, fmt.Sprintf("version = %d\n", version)), nil
}

// inherited returns the default runtime's settings, or runc's if the default has another shim. It leaves out
// those that the operator has given the drover runtime.
func (c Config) inherited() table {
	usual := c.runtimes.ByName[cmp.Or(c.runtimes.Default, stockName)]
	if usual["runtime_type"] != stockType {
		usual = c.runtimes.ByName[stockName]
	}
	inherited := table{}
	for _, key := range inheritedKeys {
		if _, given := c.runtimes.ByName[v1alpha1.RuntimeClass][key]; !given {
			inherited[key] = usual[key]
		}
	}
	if options, has := inherited[optionsKey].(table); has {
		options = maps.Clone(options)
		maps.DeleteFunc(options, func(name string, value any) bool {
			return unset(name, value) || slices.Contains(ownOptions, name) || name == binaryOption && !runsRunc(fmt.Sprint(value))
		})
		inherited[optionsKey] = options
	}
	maps.DeleteFunc(inherited, unset)
	return inherited
}

// runsRunc reports whether a program is runc, or hands its commands on to it. Drover cannot restore with another.
func runsRunc(program string) bool {
	name := filepath.Base(program)
	return strings.Contains(name, "runc") || strings.HasPrefix(name, "nvidia-container-runtime")
}

// unset also holds for the empty values that `containerd config default` spells out.
func unset(_ string, value any) bool {
	v := reflect.ValueOf(value)
	return !v.IsValid() || v.IsZero() || (v.Kind() == reflect.Map || v.Kind() == reflect.Slice) && v.Len() == 0
}
