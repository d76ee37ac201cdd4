// Package image builds OCI image archives from files. The same files always give the same archive.
package image

import (
	"archive/tar"
	"cmp"
	_ "crypto/sha256" // For go-digest.
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"runtime"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

// nameAnnotation is where containerd looks for an image's full name. Podman reads oci.AnnotationRefName.
const nameAnnotation = "io.containerd.image.name"

// Spec describes an image of one layer, which runs as root.
type Spec struct {
	// Name is the full reference, such as lab.local/workload:1.
	Name string
	// Architecture is named as in Go. Empty means this machine's.
	Architecture string
	Entrypoint   []string
	Cmd          []string
	// Root, if set, is a folder whose tree the image starts from.
	Root string
	// Pick, if set, narrows Root to the trees that match these patterns and the libraries that they need.
	// These keep their owners and times.
	Pick []string
	// Busybox, if set, is a static busybox to install in /bin with all its commands.
	Busybox string
	// Programs maps absolute paths in the image to static executables on this machine.
	Programs map[string]string
}

type entry struct {
	name    string
	content []byte
}

// Write builds the image into the file archive. others are the same image for other architectures.
func Write(archive string, spec Spec, others ...Spec) error {
	entries, err := layout(append([]Spec{spec}, others...))
	if err != nil {
		return fmt.Errorf("build %s: %w", spec.Name, err)
	}
	file, err := os.Create(archive)
	if err != nil {
		return err
	}
	defer file.Close()
	out := tar.NewWriter(file)
	for _, e := range entries {
		if err := addFile(out, e.name, 0o644, e.content); err != nil {
			return err
		}
	}
	return errors.Join(out.Close(), file.Close())
}

var schemaVersion = specs.Versioned{SchemaVersion: 2}

// files are those of an OCI image layout.
type files []entry

func layout(images []Spec) (files, error) {
	all := files{{oci.ImageLayoutFile, []byte(`{"imageLayoutVersion":"` + oci.ImageLayoutVersion + `"}`)}}
	var manifests []oci.Descriptor
	for _, spec := range images {
		manifest, err := all.addImage(spec)
		if err != nil {
			return nil, err
		}
		manifests = append(manifests, manifest)
	}
	top := manifests[0]
	if len(manifests) > 1 {
		platforms, err := json.Marshal(oci.Index{Versioned: schemaVersion, MediaType: oci.MediaTypeImageIndex, Manifests: manifests})
		if err != nil {
			return nil, err
		}
		top = all.addBlob(oci.MediaTypeImageIndex, platforms)
	}
	top.Annotations = map[string]string{nameAnnotation: images[0].Name, oci.AnnotationRefName: images[0].Name}
	index, err := json.Marshal(oci.Index{Versioned: schemaVersion, Manifests: []oci.Descriptor{top}})
	return append(all, entry{oci.ImageIndexFile, index}), err
}

func (f *files) addBlob(mediaType string, content []byte) oci.Descriptor {
	sum := digest.FromBytes(content)
	*f = append(*f, entry{path.Join(oci.ImageBlobsDir, sum.Algorithm().String(), sum.Encoded()), content})
	return oci.Descriptor{MediaType: mediaType, Digest: sum, Size: int64(len(content))}
}

func (f *files) addImage(spec Spec) (oci.Descriptor, error) {
	layer, err := buildLayer(spec)
	if err != nil {
		return oci.Descriptor{}, err
	}
	layerBlob := f.addBlob(oci.MediaTypeImageLayer, layer)
	platform := oci.Platform{OS: "linux", Architecture: cmp.Or(spec.Architecture, runtime.GOARCH)}
	config, err := json.Marshal(oci.Image{
		Platform: platform,
		Config: oci.ImageConfig{
			Entrypoint: spec.Entrypoint,
			Cmd:        spec.Cmd,
			Env:        []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
		},
		RootFS: oci.RootFS{Type: "layers", DiffIDs: []digest.Digest{layerBlob.Digest}},
	})
	if err != nil {
		return oci.Descriptor{}, err
	}
	manifest, err := json.Marshal(oci.Manifest{
		Versioned: schemaVersion,
		MediaType: oci.MediaTypeImageManifest,
		Config:    f.addBlob(oci.MediaTypeImageConfig, config),
		Layers:    []oci.Descriptor{layerBlob},
	})
	descriptor := f.addBlob(oci.MediaTypeImageManifest, manifest)
	descriptor.Platform = &platform
	return descriptor, err
}

// Digests returns the manifest digest of each image in an archive, by name. An archive with no OCI index has none.
func Digests(archive string) (map[string]digest.Digest, error) {
	file, err := os.Open(archive)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	digests := map[string]digest.Digest{}
	for in := tar.NewReader(file); ; {
		header, err := in.Next()
		if errors.Is(err, io.EOF) {
			return digests, nil
		} else if err != nil {
			return nil, fmt.Errorf("%s is not an uncompressed image archive: %w", archive, err)
		}
		if path.Clean(header.Name) != oci.ImageIndexFile {
			continue
		}
		var index oci.Index
		if err := json.NewDecoder(in).Decode(&index); err != nil {
			return nil, fmt.Errorf("read the index of %s: %w", archive, err)
		}
		for _, manifest := range index.Manifests {
			digests[manifest.Annotations[nameAnnotation]] = manifest.Digest
		}
	}
}
